"""The values that callers give to the runtime and get back."""

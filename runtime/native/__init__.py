"""The bindings of the native library and of the CUDA driver."""

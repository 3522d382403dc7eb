"""Where sequences keep their state: the pools, the KV cache and the prefix cache."""

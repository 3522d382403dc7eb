"""The generation engine: scheduling, state pools, the prefix cache and sampling."""

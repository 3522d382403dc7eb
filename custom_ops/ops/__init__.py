"""Each op's PyTorch reference, which is its definition."""

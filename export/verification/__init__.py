"""Proving that an exported module computes what PyTorch computes."""

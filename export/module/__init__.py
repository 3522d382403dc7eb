"""Exporting any PyTorch module."""

"""Sampling a token from logits, freely or under a grammar."""

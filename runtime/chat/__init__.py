"""Conversations with tools and reasoning: what a template expects, and what its model writes."""

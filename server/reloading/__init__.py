"""Replacing the models of a running server."""

"""Streaming nearest-neighbor predictions."""

"""Exact search: k-d segments of float32 blocks, which rule out most samples unmeasured."""

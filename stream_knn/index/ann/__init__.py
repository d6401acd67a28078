"""Approximate search: the window as generations of HNSW graphs, or of cells."""

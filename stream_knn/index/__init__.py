"""The window of samples, and the two ways to search it: exactly, and by HNSW."""

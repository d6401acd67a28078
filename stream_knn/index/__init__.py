"""The window of samples, and the ways to search it: exactly, by HNSW, and by cells."""

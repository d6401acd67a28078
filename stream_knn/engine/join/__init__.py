"""The join of queries with their outcomes."""

"""Writes the output topics: predictions, error replies and dead letters."""

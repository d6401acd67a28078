"""Reads the input topics: fetching, decoding, and merging the partitions by event time."""

"""Saved state: the snapshot format, its migrations, and the folder that holds it."""

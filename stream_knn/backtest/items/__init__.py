"""Scores every prediction in an item's life, for a deadline target."""

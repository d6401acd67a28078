"""From neighbors to predictions: textbook kNN, and the adaptive model."""

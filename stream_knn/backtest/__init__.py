"""`stream-knn replay`: runs a file through the engine, and scores it beside baselines."""

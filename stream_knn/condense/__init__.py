"""`stream-knn condense`: makes a file of samples smaller, and keeps its accuracy."""

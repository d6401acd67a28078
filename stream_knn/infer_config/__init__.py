"""`stream-knn init`: proposes a config from what the columns of a file hold."""

"""The engines that a worker runs, their snapshots, and where they resume reading."""

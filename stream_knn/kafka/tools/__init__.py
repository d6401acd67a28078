"""What the commands other than `run` do with Kafka."""

"""The worker, and everything else that talks to Kafka."""

"""Sharing the work among workers: the consumer group, and standby copies of shards."""

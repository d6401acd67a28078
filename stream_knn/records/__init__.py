"""Messages, files and tables to batches, by one set of rules; predictions back to messages."""

"""What an operator sees: the status line, readiness and metrics."""

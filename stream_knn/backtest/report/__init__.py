"""A backtest's results for people to read: as text, and as an HTML page with charts."""

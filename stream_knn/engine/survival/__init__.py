"""When an open item will end: its neighbors' survival curve, which gives its risk and its ETA."""

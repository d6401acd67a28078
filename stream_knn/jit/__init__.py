"""Building blocks for compiled kernels. Nothing here knows about nearest neighbors."""

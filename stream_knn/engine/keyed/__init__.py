"""One model for each value of `fields.key`."""

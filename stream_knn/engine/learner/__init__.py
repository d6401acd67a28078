"""One model: its window, and the searches that each event calls for."""

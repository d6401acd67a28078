"""Cells: an inverted file of 8-bit vectors (IVF with scalar quantization), with no training."""

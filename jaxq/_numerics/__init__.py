"""Quantization arithmetic, on plain arrays."""

"""Quantizing trees, and running unmodified functions on them."""

"""The functions that quantize and run whole models."""

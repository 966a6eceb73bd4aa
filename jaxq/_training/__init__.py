"""Low-precision training: products whose operands are quantized in both passes."""

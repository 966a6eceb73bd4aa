"""How other libraries pack quantized weights: reading them as QArrays, and writing some."""

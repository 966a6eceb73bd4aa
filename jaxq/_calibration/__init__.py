"""Post-training quantization's use of sample data: statistics, GPTQ and smoothing."""

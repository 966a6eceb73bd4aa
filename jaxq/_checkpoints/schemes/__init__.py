"""One module for each way in which another library stores quantized weights."""

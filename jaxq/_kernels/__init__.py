"""The forms of a quantized product that each platform runs fast."""

"""Published language models: their configs, their forward pass, and text for them."""

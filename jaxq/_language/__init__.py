"""Running published language models on text."""

"""The common language models: what their configs mean, and their forward pass."""

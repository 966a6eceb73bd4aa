"""Runs a function that was written for floats, following its weights to their products."""

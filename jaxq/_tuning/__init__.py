"""Checking and timing the kernels on the user's own device."""

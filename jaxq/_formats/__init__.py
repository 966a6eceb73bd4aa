"""What the bits mean: elements, formats and their grammar."""

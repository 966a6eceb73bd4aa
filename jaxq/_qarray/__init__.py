"""`QArray`, and what can be done to one without requantizing it."""

"""Training whose products run narrow."""

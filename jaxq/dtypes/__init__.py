"""Element types."""

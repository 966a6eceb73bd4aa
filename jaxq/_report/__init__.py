"""What quantizing cost, as a table, as JSON and as a plot."""

"""A parameter tree's leaves: their paths, what they are for, and the rule that each follows."""

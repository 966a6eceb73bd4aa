"""What can be learned by running a model."""

"""Reading, writing and converting checkpoints: jaxq's own, and other libraries'."""

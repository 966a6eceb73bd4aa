"""What `jax.export` holds: StableHLO's own narrow types, for compilers other than XLA to read."""

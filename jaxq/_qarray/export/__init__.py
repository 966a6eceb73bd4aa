"""QArrays in `jax.export`: StableHLO's own narrow types, for compilers other than XLA to read."""

"""A file for each family, and the one decoder that runs them all. Only the decoder imports JAX."""

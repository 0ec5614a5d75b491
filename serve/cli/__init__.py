"""The `jaxinfer` command. JAX is imported only inside the commands that run a model."""

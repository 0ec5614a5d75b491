"""The `jaxinfer` command. JAX is imported only inside the commands that run a model."""

VERSION = "0.1.0"  # The distribution's: pyproject.toml reads it from here.

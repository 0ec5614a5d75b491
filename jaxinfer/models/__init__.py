"""Model families, as Flax NNX modules that hold weights and nothing else."""

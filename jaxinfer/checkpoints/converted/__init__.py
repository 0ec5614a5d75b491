"""Reads the folders that `jaxinfer convert` writes."""

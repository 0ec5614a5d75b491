"""Reads folders of safetensors, plain or quantised."""

"""Turns a prompt and its settings into a checked `Request`, before anything runs."""

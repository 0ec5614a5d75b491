"""Fetches models from the Hugging Face hub, or from its cache."""

"""Looks after a running model: weight updates, the watchdog and shutting down."""

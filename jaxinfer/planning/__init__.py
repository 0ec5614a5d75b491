"""Decides what fits a device and which programs to compile. It reads no weights."""

"""What the families' files are written with."""

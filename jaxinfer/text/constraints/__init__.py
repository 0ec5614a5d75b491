"""Writes and compiles the grammars that constrain a reply."""

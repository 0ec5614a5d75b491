"""Runs every program that serving can reach, and compares its tokens with solo runs."""

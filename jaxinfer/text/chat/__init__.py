"""Renders conversations, and reads reasoning and tool calls from replies."""

"""Scheduling: which tokens run next, and in which pages. Imports no JAX."""

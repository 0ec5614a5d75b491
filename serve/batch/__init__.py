"""Batch jobs: a file of requests goes in, and a file of results comes out, resumably."""

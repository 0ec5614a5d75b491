"""Translates requests and replies to and from `Service`, for HTTP and for batch jobs."""

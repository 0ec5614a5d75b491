"""Stores compiled JAX executables under a key that needs no tracing. Knows nothing of models."""

from compile_cache.cache import CompileCache, Verdict
from compile_cache.entry import Entry, Header
from compile_cache.errors import CacheError
from compile_cache.folder import default_folder
from compile_cache.program import Program

__all__ = ["CacheError", "CompileCache", "Entry", "Header", "Program", "Verdict", "default_folder"]

"""Other projects' files, which scripts/make-gguf.sh downloads or makes."""

import os
from pathlib import Path

import pytest


def fetched(name: str) -> Path:
    """Skips the test if the file is missing, except in CI or if JAXINFER_TEST_GGUF is set."""
    named = os.environ.get("JAXINFER_TEST_GGUF")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(named or cache / "jaxinfer-gguf") / name
    if not (named or os.environ.get("CI") or path.exists()):
        pytest.skip("needs the files of scripts/make-gguf.sh")
    return path

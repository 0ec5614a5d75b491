"""Digests of a model's files. Every byte counts, and is read only once a job."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxinfer.checkpoints.tensors import read_bytes
from serve.batch.errors import JobError, file_errors

Fingerprints = dict[str, dict[str, Any]]  # By path: a `stamp` and a `digest`.

_PIECE_BYTES = 8 * 2**20  # Part of the job file's format, since digests are of pieces' digests.
_THREADS = 8
_QUIET_BYTES = 2**30


def fingerprint(paths: Iterable[Path], known: Mapping[str, Any]) -> Fingerprints:
    """Reads only the files whose stamps are not as `known`."""
    stamps = {str(path): _stamp(path) for path in sorted(paths)}
    found = {path: _recall(known.get(path), stamp) for path, stamp in stamps.items()}
    unread = {path: stamps[path][0] for path, digest in found.items() if digest is None}
    if (size := sum(unread.values())) >= _QUIET_BYTES:
        print(f"Reading {size / 2**30:.1f} GiB to identify the weights", file=sys.stderr)
    with ThreadPoolExecutor(_THREADS) as pool:
        found |= {path: _digest(pool, Path(path), size) for path, size in unread.items()}
    return {path: {"stamp": stamps[path], "digest": found[path]} for path in stamps}


def combined(paths: Iterable[Path], fingerprints: Fingerprints) -> str:
    """Names play no part, so a model may be moved."""
    digests = sorted(fingerprints[str(path)]["digest"] for path in paths)
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def check_unchanged(fingerprints: Fingerprints) -> None:
    for path, known in fingerprints.items():
        if _stamp(Path(path)) != known["stamp"]:
            raise JobError(f"{path} was changed while the model was loading")


def _stamp(path: Path) -> list[int]:
    """A copy can keep a file's size and mtime. Any write moves its ctime, which nobody can set."""
    with file_errors("read", path):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _recall(known: object, stamp: list[int]) -> str | None:
    match known:
        case {"stamp": then, "digest": str(digest)} if then == stamp:
            return digest
    return None


def _digest(pool: ThreadPoolExecutor, path: Path, size: int) -> str:
    def of_piece(start: int) -> bytes:
        piece = read_bytes(path, start, min(_PIECE_BYTES, size - start))
        return hashlib.sha256(piece.data).digest()

    return hashlib.sha256(b"".join(pool.map(of_piece, range(0, size, _PIECE_BYTES)))).hexdigest()

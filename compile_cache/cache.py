"""The cache: programs go in, loaded executables come out."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax

from compile_cache import bundle
from compile_cache.entry import Entry, Header, decode, encode
from compile_cache.errors import CacheError, DamagedEntry, UntrustedEntry, one_line
from compile_cache.folder import Folder, default_folder
from compile_cache.key import derive_key
from compile_cache.module_hash import module_hash
from compile_cache.program import Program

logger = logging.getLogger("compile_cache")

_MAX_DEFAULT_JOBS = 8  # Each compile holds a whole module in memory, and uses threads of its own.


@dataclass(frozen=True)
class Verdict:
    name: str
    key: str
    status: Literal["ok", "missing", "damaged", "mismatch"]
    damage: str | None = None


def _note_key(name: str, programs: Sequence[Program]) -> str:
    return hashlib.sha256(" ".join([name, *map(derive_key, programs)]).encode()).hexdigest()


class CompileCache:
    """Any number of threads and processes may share one folder.

    `origin` is recorded, as JSON, in each entry written. It is not part of the key.
    """

    def __init__(
        self, folder: Path | str | None = None, origin: Mapping[str, Any] | None = None
    ) -> None:
        self.folder = Path(os.path.expanduser(folder or default_folder())).absolute()
        self.compiles = 0
        self.hits = 0
        self._files = Folder(self.folder)
        self._origin = None if origin is None else dict(origin)
        self._counting = threading.Lock()
        self._warned: set[str] = set()

    def key(self, program: Program) -> str:
        return derive_key(program)

    def get(self, program: Program) -> jax.stages.Compiled:
        """Loads the program, or compiles and stores it. A failure to store is only a warning."""
        key = derive_key(program)
        if compiled := self._load(program, key, warn=False):
            return compiled
        with self._files.lock(key):
            if compiled := self._load(program, key, warn=True):  # Built while this one waited.
                return compiled
            lowered, compiled = self._compile(program)
            try:
                self._store(program, key, lowered, compiled)
            except CacheError as error:
                if str(error) not in self._warned:  # A full disk fails every program alike.
                    self._warned.add(str(error))
                    logger.warning("%s was not cached: %s", program.name, error)
            return compiled

    def contains(self, program: Program) -> bool:
        """Whether an intact entry exists. It is not loaded."""
        return self._is_intact(program, derive_key(program), warn=False)

    def fill(
        self,
        programs: Iterable[Program],
        jobs: int | None = None,
        on_done: Callable[[Program, bool], object] | None = None,
    ) -> int:
        """Compiles the programs that have no intact entry, and returns how many there were.

        `on_done(program, compiled)` runs on the calling thread. JAX's context managers are local
        to a thread, so those around this call do not apply to the programs.
        """
        if jobs is not None and jobs < 1:
            raise CacheError(f"jobs must be at least 1, not {jobs}")
        compiled = 0
        pool = ThreadPoolExecutor(jobs or min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS), "compile")
        try:
            futures = {pool.submit(self._ensure, program): program for program in programs}
            for future in as_completed(futures):
                compiled += future.result()
                if on_done is not None:
                    on_done(futures[future], future.result())
        finally:
            pool.shutdown(cancel_futures=True)
        return compiled

    def recall(self, name: str, programs: Sequence[Program]) -> Any:
        """What `remember` stored about exactly these programs, or None."""
        key = _note_key(name, programs)
        try:
            stored = self._read(key)
        except DamagedEntry as damage:
            self._warn_unusable(f"the {name}", key, damage)
            return None
        if stored is None:
            return None
        self._files.mark_used(key)
        return json.loads(bytes(stored[1]))

    def remember(self, name: str, programs: Sequence[Program], values: object) -> None:
        """Keeps JSON values as an entry. A failure to store is only a warning."""
        key, device = _note_key(name, programs), programs[0].devices()[0].device_kind
        header = Header(key, name, "", device, jax.__version__, self._origin)
        try:
            self._files.write(key, encode(header, json.dumps(values).encode()))
        except CacheError as error:
            logger.warning("the %s were not cached: %s", name, error)

    def verify(self, programs: Iterable[Program]) -> list[Verdict]:
        """Lowers each stored program again. A mismatch means that its key omits something."""
        return [self._verify(program) for program in programs]

    def entries(self) -> list[Entry]:
        """Checks every checksum, and loads nothing. The most recently used comes first."""
        return self._files.entries()

    def prune(
        self, *, unused_seconds: float | None = None, max_bytes: int | None = None
    ) -> list[Entry]:
        """Removes what is damaged, long unused, or least recently used and over the size."""
        removed, total = [], 0
        for entry in self.entries():
            damaged = entry.damage and not entry.untrusted
            total += 0 if damaged else entry.size
            unused = unused_seconds is not None and time.time() - entry.last_used > unused_seconds
            if damaged or unused or (max_bytes is not None and total > max_bytes):
                self._files.remove(entry.key)
                removed.append(entry)
        self._files.remove_abandoned_scratch()
        return removed

    def export_bundle(self, path: Path) -> int:
        """Writes every intact entry to one file, and returns how many there were."""
        keys = []
        for entry in self.entries():
            if entry.damage:
                logger.warning("left out %s: %s", self._files.file(entry.key), entry.damage)
            else:
                keys.append(entry.key)
        if not keys:
            raise CacheError(f"{self.folder} has no entries to export")
        bundle.write_bundle(self._files, keys, path)
        return len(keys)

    def import_bundle(self, path: Path) -> int:
        """Adds a bundle's entries. Loading one later runs its author's code."""
        return bundle.read_bundle(self._files, path)

    def _read(self, key: str) -> tuple[Header, memoryview] | None:
        data = self._files.read(key)
        return None if data is None else decode(data, key)

    def _load(self, program: Program, key: str, *, warn: bool) -> jax.stages.Compiled | None:
        try:
            if (stored := self._read(key)) is None:
                return None
            compiled = program.load(stored[1])
        except Exception as error:  # Neither pickle nor XLA says what it may raise.
            if warn:
                self._warn_unusable(program.name, key, error)
            return None
        self._files.mark_used(key)
        with self._counting:
            self.hits += 1
        return compiled

    def _is_intact(self, program: Program, key: str, *, warn: bool) -> bool:
        try:
            return self._read(key) is not None
        except DamagedEntry as damage:
            if warn:
                self._warn_unusable(program.name, key, damage)
            return False

    def _warn_unusable(self, name: str, key: str, error: Exception) -> None:
        file = self._files.file(key)
        if not isinstance(error, UntrustedEntry):
            logger.warning("rebuilding %s, as %s is damaged: %s", name, file, one_line(error))
        elif str(error) not in self._warned:  # The whole folder is usually alike.
            self._warned.add(str(error))
            logger.warning("compiling again in place of %s and any like it: %s", file, error)

    def _ensure(self, program: Program) -> bool:
        key = derive_key(program)
        if not self._is_intact(program, key, warn=False):
            with self._files.lock(key):
                if not self._is_intact(program, key, warn=True):
                    try:
                        self._store(program, key, *self._compile(program))
                    except CacheError as error:
                        raise CacheError(f"{program.name} was not cached: {error}") from error
                    return True
        self._files.mark_used(key)
        return False

    def _compile(self, program: Program) -> tuple[jax.stages.Lowered, jax.stages.Compiled]:
        lowered = program.lower()
        compiled = program.compile(lowered)
        with self._counting:
            self.compiles += 1
        return lowered, compiled

    def _store(
        self, program: Program, key: str, lowered: jax.stages.Lowered, compiled: jax.stages.Compiled
    ) -> None:
        header = Header(
            key=key,
            name=program.name,
            module_hash=module_hash(lowered),
            device=program.devices()[0].device_kind,
            jax=jax.__version__,
            origin=self._origin,
        )
        self._files.write(key, encode(header, program.serialize(compiled)))

    def _verify(self, program: Program) -> Verdict:
        key = derive_key(program)
        try:
            stored = self._read(key)
        except DamagedEntry as damage:
            return Verdict(program.name, key, "damaged", str(damage))
        if stored is None:
            return Verdict(program.name, key, "missing")
        same = module_hash(program.lower()) == stored[0].module_hash
        return Verdict(program.name, key, "ok" if same else "mismatch")

"""The files of a cache: `KEY.entry`, and while one is being built, `KEY.lock` and `KEY.*.tmp`."""

import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from compile_cache.entry import Entry, decode
from compile_cache.errors import CacheError, DamagedEntry, one_line

ENTRY_NAME = re.compile(r"([0-9a-f]{64})\.entry")
_SCRATCH_NAME = re.compile(r"[0-9a-f]{64}\.(lock|\w+\.tmp)")
_ABANDONED_SECONDS = 3600


def default_folder() -> Path:
    if named := os.environ.get("JAXINFER_CACHE_DIR"):
        return Path(os.path.expanduser(named))
    home = os.environ.get("XDG_CACHE_HOME", "")
    # The XDG specification says to ignore a relative path.
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache")) / "jaxinfer"


class Folder:
    """Made at the first write. Whoever can write here can run code as anyone who loads an entry."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(OSError):  # One that is absent or out of reach holds nothing to load.
            self._check_private()

    def file(self, key: str) -> Path:
        return self.path / f"{key}.entry"

    def read(self, key: str) -> bytes | None:
        try:
            with self.file(key).open("rb") as file:
                # The folder may have been replaced since it was checked. This file cannot be.
                if reason := _why_not_private(os.fstat(file.fileno())):
                    raise DamagedEntry(f"it {reason}")
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DamagedEntry(f"it cannot be read: {one_line(error)}") from None

    def write(self, key: str, data: bytes) -> None:
        try:
            self.create()
            with atomic_file(self.file(key)) as file:
                file.write(data)
        except OSError as error:
            raise CacheError(f"{self.path} cannot be written: {one_line(error)}") from None

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_private()

    def mark_used(self, key: str) -> None:
        with suppress(OSError):  # A read-only cache still serves.
            os.utime(self.file(key))

    def entries(self) -> list[Entry]:
        """Checks every checksum. The most recently used comes first."""
        found = []
        for name in self._names():
            if match := ENTRY_NAME.fullmatch(name):
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    found.append(self._entry(match[1]))
        return sorted(found, key=lambda entry: -entry.last_used)

    def remove(self, key: str) -> None:
        try:
            self.file(key).unlink(missing_ok=True)
        except OSError as error:
            raise CacheError(f"{self.file(key)} cannot be removed: {one_line(error)}") from None

    def remove_abandoned_scratch(self) -> None:
        """Only a process that was killed leaves any."""
        for name in filter(_SCRATCH_NAME.fullmatch, self._names()):
            with suppress(OSError):
                if time.time() - (self.path / name).stat().st_mtime > _ABANDONED_SECONDS:
                    (self.path / name).unlink()

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Excludes other threads and processes, and is released if the holder dies.

        It only saves duplicate work, since writes are atomic. So where it cannot be had, as on a
        read-only disk, the caller goes on without it.
        """
        path = self.path / f"{key}.lock"
        descriptor = None
        with suppress(OSError):
            self.create()
            descriptor = _acquire(path)
            for leftover in self.path.glob(f"{key}.*.tmp"):
                leftover.unlink()
        try:
            yield
        finally:
            if descriptor is not None:
                with suppress(OSError):
                    path.unlink()
                os.close(descriptor)

    def _entry(self, key: str) -> Entry:
        status = self.file(key).lstat()
        try:
            header, _ = decode(self.read(key) or b"", key)
        except DamagedEntry as damage:
            return Entry(key, status.st_size, status.st_mtime, None, str(damage))
        return Entry(key, status.st_size, status.st_mtime, header, None)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CacheError(f"{self.path} cannot be listed: {one_line(error)}") from None

    def _check_private(self) -> None:
        status = self.path.stat()
        if not stat.S_ISDIR(status.st_mode):
            raise CacheError(f"the compile cache {self.path} is not a folder")
        if reason := _why_not_private(status):
            raise CacheError(
                f"the compile cache {self.path} {reason}, and loading an entry runs code; "
                "use a folder of your own, with mode 700"
            )


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A private file that appears at `path` whole, or not at all."""
    descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)  # Some file systems report a full disk no sooner.
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def _why_not_private(status: os.stat_result) -> str | None:
    if status.st_uid not in (os.geteuid(), 0):
        return "belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "can be written by other users"
    return None


def _acquire(path: Path) -> int:
    """A holder removes the file as it leaves, so a waiter may find that it locked a dead one."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)

"""One commit of a repository on the Hugging Face hub, kept in the hub library's cache.

Files are asked for by name, because many mirrors cannot list them. Downloads go by commit, so the
cache's ref, which tells an offline start what commit to open, moves only when we move it.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import hf_hub_download, repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from jaxinfer.checkpoints.hub import ranges as hub_ranges
from jaxinfer.checkpoints.hub.errors import (
    is_transient,
    lacks_file,
    one_line_errors,
    reason,
    status_of,
    withholds_repository,
)
from jaxinfer.checkpoints.safetensors.layouts import LAYOUTS, TOKENIZER_FILES
from jaxinfer.checkpoints.safetensors.quant_config import MODELOPT_FILE
from jaxinfer.checkpoints.sentence_transformers import MODEL_FILE, TRANSFORMER_FILE
from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.files import open_file, write_atomically

_LAYOUT_FILES = [name for layout in LAYOUTS for name in (layout.config, layout.index)]
_OPTIONAL_FILES = ["generation_config.json", MODELOPT_FILE, *TOKENIZER_FILES]
_NOTED_FILES = [*_OPTIONAL_FILES, MODEL_FILE, TRANSFORMER_FILE]  # If they cannot be had.
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")
_COMMIT = re.compile(r"\w[\w.-]*", re.ASCII)  # It names a folder. Not every mirror gives a hash.
_PARALLEL_REQUESTS, _PARALLEL_RANGES = 4, 8
_UNLISTED = "the hub lists no files; name a GGUF file in full, as owner/name:FILE.gguf"


class Repository:
    """Finds the commit that `revision` names. If the hub cannot say, the cache stands in for it.

    `likely_files` may be in the repository. Some mirrors name the commit only for such a file.
    """

    def __init__(self, name: str, revision: str | None, likely_files: Sequence[str] = ()) -> None:
        self.name = name
        self._revision = revision or constants.DEFAULT_REVISION
        self._failure: Exception | None = None  # Why only the cache is used.
        self._known_file: str | None = None  # One that the hub has.
        self._forbidden: set[str] = set()
        with one_line_errors(name, self._revision):
            cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
            self._root = cache / repo_folder_name(repo_id=name, repo_type="model")
            self._offline_commit = self._read_ref()
            self._commit = self._resolve([*(layout.config for layout in LAYOUTS), *likely_files])
        self.folder = self._root / "snapshots" / self._commit
        self._headers = self._root / ".jaxinfer-headers" / self._commit
        if not self._weights_of(self._offline_commit):
            self.keep_for_offline()

    def keep_for_offline(self) -> None:
        """Makes this the commit that the revision opens offline. Call it once it is complete."""
        if self._offline_commit != self._commit:
            self._offline_commit = self._commit
            self._write_ref()

    def has(self, file: str) -> bool:
        """Without the hub, whether the file or its header is in the cache."""
        if (self.folder / file).exists() or (self._headers / file).exists():
            return True
        marker = self._root / ".no_exist" / self._commit / file  # The library's own record.
        if self._failure is not None or marker.exists():
            return False
        with one_line_errors(self.name, self._revision, file):
            try:
                return self._ask_for(file, marker, retry=False)
            except errors.HfHubHTTPError as error:
                if withholds_repository(error):
                    raise
                if self.listing:
                    return file in self.listing
                if status_of(error) == 403:  # What an object store says of a file that it lacks.
                    self._forbidden.add(file)
                    return False
            except Exception:  # A dropped connection, which deserves another try too.
                pass
            return self._ask_for(file, marker, retry=True)

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those that are not in `folder` yet."""
        pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
        try:
            list(pool.map(self._download, sorted(files)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # A large file would hold up Ctrl-C.

    def fetch_small_files(self) -> None:
        """Downloads whichever configs, indexes, tokenizer files and templates there are."""
        self.fetch_optional([*_LAYOUT_FILES, *_OPTIONAL_FILES])
        if not all((self.folder / n).exists() for n in ("tokenizer.json", "chat_template.jinja")):
            self.fetch_optional(["tekken.json"])  # It is large, and those two would win over it.
        if not (self.folder / "tokenizer.json").exists():
            self.fetch_optional(["vocab.json", "merges.txt", "added_tokens.json"])

    def fetch_optional(self, files: Iterable[str]) -> None:
        """Downloads whichever of these small files there are."""

        def fetch_if_there(file: str) -> None:
            if self.has(file):
                self._download(file, _NoBar)

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(fetch_if_there, files))

    def open_header(self, path: Path) -> AbstractContextManager[BufferedReader]:
        """Opens a file of `folder` to read its header, without downloading the rest."""
        if path.exists():
            return open_file(path)
        file = path.relative_to(self.folder).as_posix()
        return hub_ranges.open_remote(path, self._headers / file, partial(self._read_range, file))

    def read_small_tensors(self, tensors: Sequence[StoredTensor]) -> dict[str, np.ndarray] | None:
        """Plain tensors by name, with a request for each. None if the hub will not serve ranges."""

        def read(tensor: StoredTensor) -> bytes | None:
            file = tensor.path.relative_to(self.folder).as_posix()
            with self._url_of(file) as url:
                return hub_ranges.read_range_alone(url, tensor.offset, tensor.nbytes)

        values, pool = {}, ThreadPoolExecutor(_PARALLEL_RANGES)
        try:
            for tensor, data in zip(tensors, pool.map(read, tensors), strict=True):
                if data is None:
                    return None
                values[tensor.name] = np.frombuffer(data, tensor.dtype).reshape(tensor.shape)
        finally:
            pool.shutdown(cancel_futures=True)
        return values

    @cached_property
    def listing(self) -> list[str]:
        """The commit's files. Empty if the hub does not list them."""
        if self._failure is None:
            with suppress(Exception):  # Mirrors fail here in every way, even with a web page.
                if siblings := self._model_info(self._url_revision).siblings:
                    return [sibling.rfilename for sibling in siblings]
            with suppress(Exception):
                return HfApi().list_repo_files(self.name, revision=self._url_revision)
        return []

    @property
    def description(self) -> str:
        """For an error that says what the repository lacks."""
        if self._failure is not None:
            return f"{self.name} (as cached, since {reason(self._failure)})"
        if self.listing:
            return self.name
        return f"{self.name} (as far as is known, since {_UNLISTED})"

    def downloaded_files(self) -> list[str]:
        return _names_under(self.folder)

    def files_with_headers(self) -> list[str]:
        return _names_under(self._headers)

    def notes(self) -> tuple[str, ...]:
        """Lines for start-up about what may differ from a start with the whole repository."""
        notes = []
        if self._failure is not None and not constants.HF_HUB_OFFLINE:
            notes.append(f"using the cached commit {self._commit}: {reason(self._failure)}")
        if forbidden := ", ".join(sorted(self._forbidden.intersection(_NOTED_FILES))):
            notes.append(f"the hub answered 403 for these files, so they are not used: {forbidden}")
        if self._failure is not None and (uncached := ", ".join(self._uncached_files())):
            notes.append(f"these files are not in the hub cache, so they are not used: {uncached}")
        return tuple(notes)

    def _resolve(self, files: Sequence[str]) -> str:
        """A busy hub is tried again only if the cache has no model to offer."""
        cached = self._offline_commit or self._revision
        weights = self._weights_of(cached)
        files = [*files, *weights[:1]]
        try:
            try:
                return self._ask_for_commit(files, retry=False)
            except Exception as error:
                if weights or not is_transient(error):
                    raise
            return self._ask_for_commit(files, retry=True)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:
            places = (self._root / kind / cached for kind in ("snapshots", ".jaxinfer-headers"))
            if not (_COMMIT.fullmatch(cached) and any(place.is_dir() for place in places)):
                raise
            self._failure = error
            return cached

    def _ask_for_commit(self, files: Sequence[str], retry: bool) -> str:
        """The reply for a file names the commit, on the hub itself even if there is no file."""
        failures = []
        for file in files:
            try:
                commit = self._head(file, self._revision, retry).commit_hash
            except errors.HfHubHTTPError as error:
                if withholds_repository(error) or isinstance(error, errors.RevisionNotFoundError):
                    raise
                if retry and is_transient(error):
                    raise
                if commit := error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT):
                    return _checked(commit)
                failures.append(error)
            else:
                self._known_file = file
                return _checked(commit)
        try:
            return _checked(self._model_info(self._revision).sha)
        except Exception:
            if all(map(lacks_file, failures)):
                raise ValueError(f"it has no config.json (HTTP 404), and {_UNLISTED}") from None
            raise next(filter(is_transient, failures), failures[0]) from None

    def _ask_for(self, file: str, marker: Path, retry: bool) -> bool:
        try:
            self._head(file, self._url_revision, retry)
        except errors.HfHubHTTPError as error:
            if not lacks_file(error):
                raise
            # A bare 404 may be a passing fault of a mirror, so it is not remembered.
            if error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT):
                with suppress(OSError):
                    write_atomically(marker, b"")
            return False
        return True

    @cached_property
    def _url_revision(self) -> str:
        """The commit, unless this is a mirror that serves files only under a branch's name."""
        if self._known_file is not None and self._revision != self._commit:
            try:
                self._head(self._known_file, self._commit)
            except errors.HfHubHTTPError as error:
                if not is_transient(error):
                    return self._revision
        return self._commit

    def _head(self, file: str, revision: str, retry: bool = False) -> Any:
        url = hf_hub_url(self.name, file, revision=revision)
        return get_hf_file_metadata(
            url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=retry
        )

    def _model_info(self, revision: str) -> Any:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return HfApi().model_info(self.name, revision=revision, timeout=timeout)

    def _download(self, file: str, bar: type[tqdm] | None = None) -> None:
        if (self.folder / file).exists():
            return
        with one_line_errors(self.name, self._revision, file):
            if self._failure is not None:
                raise self._failure
            try:
                hf_hub_download(self.name, file, revision=self._url_revision, tqdm_class=bar)
            finally:
                if self._url_revision != self._commit:
                    self._write_ref()  # A download by a branch's name has moved it.
            if not (self.folder / file).exists():
                raise ValueError(f"the hub sent it from another commit than {self._commit}")

    def _read_range(self, file: str, start: int, count: int) -> tuple[int, bytes]:
        with self._url_of(file) as url:
            return hub_ranges.read_range(url, start, count)

    @contextmanager
    def _url_of(self, file: str) -> Iterator[str]:
        """A failure inside the block becomes one line that names the file."""
        with one_line_errors(self.name, self._revision, file):
            if self._failure is not None:
                raise self._failure
            yield hf_hub_url(self.name, file, revision=self._url_revision)

    def _read_ref(self) -> str | None:
        with suppress(OSError, UnicodeError):
            return (self._root / "refs" / self._revision).read_text().strip() or None
        return None

    def _write_ref(self) -> None:
        if self._offline_commit not in (None, self._revision):
            with suppress(OSError):  # The cache may be read-only.
                self.folder.mkdir(parents=True, exist_ok=True)  # `hf cache` expects a snapshot.
                ref = self._root / "refs" / self._revision
                write_atomically(ref, str(self._offline_commit).encode())

    def _weights_of(self, commit: str | None) -> list[str]:
        names = _names_under(self._root / "snapshots" / commit) if commit else []
        return [name for name in names if name.lower().endswith(_WEIGHT_SUFFIXES)]

    def _uncached_files(self) -> list[str]:
        """Known only if the library has kept a listing, which its older versions never do."""
        with suppress(Exception):
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self._commit)
            return [f.path for f in tree if f.path in _NOTED_FILES and not self.has(f.path)]
        return []


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def _checked(commit: str | None) -> str:
    if commit is None or not _COMMIT.fullmatch(commit):
        raise ValueError(f"{constants.ENDPOINT} names no commit; check HF_ENDPOINT and any proxy")
    return commit


def _names_under(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if os.path.exists(path))
    return sorted(path.relative_to(folder).as_posix() for path in found)

"""Downloads from the Hugging Face hub. Its library settles tokens, caching and offline use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from jaxinfer.checkpoints.tensor_files import INDEX_FILE, SINGLE_FILE, read_index
from jaxinfer.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
_PARALLEL_DOWNLOADS = 4


class _NoBar(tqdm):
    """`snapshot_download` draws bars even when every file is already here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def fetch_small_files(repo: str, revision: str | None) -> Path:
    """Returns the snapshot's folder, which is named for its commit."""
    with _one_line_errors(repo, revision):
        folder = Path(
            snapshot_download(
                repo,
                revision=revision,
                allow_patterns=[*_SMALL_FILES, INDEX_FILE],
                tqdm_class=_NoBar,
            )
        )
    if not (folder / "config.json").exists():
        raise CheckpointError(
            f"{repo} has no config.json; only safetensors checkpoints are supported, not GGUF"
        )
    return folder


def fetch_weights(repo: str, folder: Path) -> None:
    """Adds the weights of the same commit to a folder that `fetch_small_files` returned."""

    def fetch(name: str) -> None:
        with _one_line_errors(repo, folder.name, name):
            hf_hub_download(repo, name, revision=folder.name)

    index = folder / INDEX_FILE
    names = set(read_index(index).values()) if index.exists() else {SINGLE_FILE}
    missing = sorted(name for name in names if not (folder / name).exists())
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        list(pool.map(fetch, missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _one_line_errors(repo: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library lets its HTTP client's own errors through.
        raise CheckpointError(_explain(error, repo, revision, file)) from error


def _explain(error: Exception, repo: str, revision: str | None, file: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on the hub, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    local = isinstance(error, errors.LocalEntryNotFoundError)
    if isinstance(error, errors.EntryNotFoundError) and not local:
        return f"{repo} has no {file}; only safetensors weights are supported, not .bin or GGUF"
    if local and constants.HF_HUB_OFFLINE:
        reason = "it is not in the hub cache, and HF_HUB_OFFLINE is set"
    else:
        cause = error.__cause__ if local and error.__cause__ else error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if file is None:
        return f"{repo} is not a folder, and could not be fetched from the hub: {reason}"
    return f"{file} of {repo} could not be fetched from the hub: {reason}"

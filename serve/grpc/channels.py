"""A client's connection: its options, its TLS and its key."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from jaxinfer.errors import OptionError
from serve.access import client_key

StrPath = str | os.PathLike[str]

_TLS_SCHEME = "grpcs://"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A long prompt's logprobs pass the default 4 MiB.
    # Notices a server that has vanished, however long a call waits in its queue.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def open_channel(flavour: ModuleType, address: str, ca_cert: StrPath | None) -> Any:
    """`flavour` is `grpc` or `grpc.aio`."""
    target = address.removeprefix(_TLS_SCHEME).removeprefix("grpc://")
    if ca_cert is None and not address.startswith(_TLS_SCHEME):
        return flavour.insecure_channel(target, _CHANNEL_OPTIONS)
    try:
        roots = None if ca_cert is None else Path(ca_cert).read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {ca_cert}: {error.strerror}") from None
    return flavour.secure_channel(target, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS)


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = client_key(api_key)
    return (("authorization", f"Bearer {key}"),) if key else ()

"""Who may call, and over what: the same on every port."""

import hmac
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jaxinfer.errors import OptionError
from serve.origins import Origins

KEY_VARIABLE = "JAXINFER_API_KEY"


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # With none, no key is demanded.
    tls_cert: Path | None = None  # A PEM chain. With it, every port speaks only TLS.
    tls_key: Path | None = None
    origins: Origins = field(default_factory=Origins)

    def check(self) -> None:
        """Raises now, with the reason, what would otherwise go wrong once the model has loaded."""
        for key in self.api_keys:
            _check_key(key)
        if self.tls_cert is not None and self.tls_key is not None:
            _check_tls(self.tls_cert, self.tls_key)
        elif self.tls_cert or self.tls_key:
            raise OptionError("--tls-cert and --tls-key go together")

    def identify(self, headers: Mapping[str, str]) -> str | None:
        """Names the valid key in these headers by its place in `api_keys`, which is no secret."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            for number, key in enumerate(self.api_keys):
                if hmac.compare_digest(offered.encode(errors="replace"), key.encode()):
                    return str(number)
        return None


def keys_from_environment() -> tuple[str, ...]:
    """White space separates them, since a key may hold any other printable character.

    A blank variable, as from a missing secret, gives one empty key, which `Access.check` refuses.
    """
    value = os.environ.get(KEY_VARIABLE)
    return () if value is None else tuple(value.split() or [""])


def client_key(given: str | None) -> str | None:
    """The key that a client sends: the given one, or else the environment's first."""
    key = next(iter(keys_from_environment()), None) if given is None else given
    if key:
        _check_key(key)
    return key or None


def _check_key(key: str) -> None:
    if not re.fullmatch(r"[!-~]+", key):
        raise OptionError("the API key must be printable ASCII with no spaces, and not empty")


def _check_tls(cert: Path, key: Path) -> None:
    def no_passphrase() -> str:
        raise OptionError(f"{key} has a passphrase, which is not supported")

    try:
        for path in (cert, key):
            path.read_bytes()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, no_passphrase)
    except ssl.SSLError:
        raise OptionError(f"{cert} and {key} are not a PEM certificate and its key") from None
    except OSError as error:
        raise OptionError(f"cannot read {error.filename}: {error.strerror}") from None

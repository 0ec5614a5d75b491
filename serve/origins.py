"""Keeps out web pages that the server's owner has not allowed.

A browser lets any page send a POST to any address, and names the page's site in `Origin`. A page
can also point its own host name at this machine (DNS rebinding). Its GETs then have no `Origin`,
and only `Host` gives it away.
"""

import ipaddress
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from jaxinfer.checks import show
from jaxinfer.errors import OptionError

ANY = "*"
# No public DNS server can answer for these. Containers reach their host by the last two.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Origins:
    """What the owner has allowed, written as browsers send it. Hosts have no port."""

    allowed_origins: frozenset[str] = frozenset()
    allowed_hosts: frozenset[str] = frozenset()
    bound_host: str = "localhost"

    @classmethod
    def parse(cls, origins: Iterable[str], hosts: Iterable[str], bound_host: str) -> Self:
        return cls(frozenset(map(_origin, origins)), frozenset(map(_host, hosts)), bound_host)

    def host_refusal(self, host: str | None, local_address: str, has_keys: bool) -> str | None:
        """Why a request with this `Host`, which arrived at `local_address`, is refused.

        Unless hosts are listed, it is checked only on loopback and without keys. A page has no
        key, and on other addresses the server cannot know what its network calls it.
        """
        checked = self.allowed_hosts or (not has_keys and _is_loopback(local_address))
        if not host or not checked or ANY in self.allowed_hosts or self._is_known(host):
            return None
        return f"the host {show(host)} is not allowed; the server's --allowed-host can allow it"

    def origin_refusal(self, origin: str | None, host: str | None, has_keys: bool) -> str | None:
        """Why a request with this `Origin` is refused.

        A proxy may serve a page under the server's own name. Without keys that name must be a
        known one, since a rebinding page also has the same origin as its request.
        """
        if origin is None or self.allowed_origins & {origin, ANY}:
            return None
        if host and origin.partition("://")[2] == host and (has_keys or self._is_known(host)):
            return None
        flag = "--allowed-origin"
        return f"the origin {show(origin)} is not allowed; the server's {flag} can allow it"

    def _is_known(self, host: str) -> bool:
        """An IP address cannot be rebound, so it is always accepted."""
        name = _name(host)
        own = (*_LOCAL_NAMES, self.bound_host.lower(), socket.gethostname().lower())
        local = name in own or name.endswith(".localhost") or _address(name) is not None
        return bool(name) and (local or name in self.allowed_hosts)


def _origin(given: str) -> str:
    origin = given.lower().removesuffix("/")
    scheme, _, host = origin.partition("://")
    if given != ANY and not (scheme and _name(host)):
        wanted = f"SCHEME://HOST[:PORT] or {ANY}"
        raise OptionError(f"--allowed-origin takes {wanted}, not {show(given)}")
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _host(given: str) -> str:
    if not (name := given if given == ANY or _address(given) else _name(given)):
        raise OptionError(f"--allowed-host takes a host name or {ANY}, not {show(given)}")
    return name


def _name(host: str) -> str:
    """The name or address in HOST[:PORT], or "" if it is malformed."""
    try:
        parts = urlsplit(f"//{host}")
        _ = parts.port  # Raises unless it is a number.
    except ValueError:
        return ""
    if parts.netloc != host or not host.isascii() or set(host) & set("@*, "):
        return ""
    return (parts.hostname or "").removesuffix(".")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address is not None and address.is_loopback

"""Authentication by API key, and the origin checks that apply without keys."""

import hashlib
import hmac
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers

from marglik.errors import MarglikError
from marglik.settings import Settings

ANONYMOUS_OWNER = "anyone"  # owns every table when no keys are configured


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        self._owners = [_hash_key(key.encode()) for key in settings.api_keys]
        self._host_names = {"localhost", *(name.lower() for name in settings.allowed_hosts)}

    def authenticate_request(self, headers: Headers) -> str:
        """Return the owner id of the request's bearer key. Raise `unauthorized` if the key is absent or unknown."""
        if not self._owners:
            return ANONYMOUS_OWNER
        scheme, _, key = headers.get("authorization", "").partition(" ")
        owner = _hash_key(key.strip().encode("latin-1"))
        match_count = sum(hmac.compare_digest(owner, known_owner) for known_owner in self._owners)
        if scheme.lower() != "bearer" or not match_count:
            raise MarglikError("unauthorized", "Send one of the service's keys as `Authorization: Bearer KEY`.")
        return owner

    def check_origin(self, headers: Headers) -> None:
        """Without API keys, refuse cross-origin requests and unlisted host names, by the Origin and Host headers."""
        if self._owners:
            return
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # DNS rebinding can point a host name at this machine, but cannot change the meaning of an IP address.
        if name not in self._host_names and _parse_address(name) is None:
            raise MarglikError(
                "unauthorized",
                "Without keys the service accepts only localhost and IP addresses as Host. "
                "List this host's name in MARGLIK_ALLOWED_HOSTS, or set MARGLIK_API_KEYS.",
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise MarglikError("unauthorized", "A web page from another origin may not call this service.")


def describe_unsafe_exposure(settings: Settings) -> str | None:
    """Return an error message if `settings` expose the service beyond loopback without keys, and otherwise None."""
    address = _parse_address(settings.host)
    is_loopback = settings.host == "localhost" or (address is not None and address.is_loopback)
    if is_loopback or settings.api_keys or settings.access_control == "off":
        return None
    return (
        f"Other machines can reach {settings.host}. Set MARGLIK_API_KEYS, "
        "or MARGLIK_ACCESS_CONTROL=off if a proxy or firewall restricts access."
    )


def _hash_key(key: bytes) -> str:
    # A digest has a fixed length for the comparison, and does not reveal the key in a table's file name.
    return hashlib.sha256(b"marglik owner " + key).hexdigest()


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None

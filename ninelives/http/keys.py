"""API keys, and the tenant that each stands for."""

import hashlib
import re

from aiohttp import web

from ninelives import StartupError
from ninelives.config.server_settings import ServerSettings

TENANT = web.RequestKey("tenant", str)  # unset if the call needs no key, or has none

_NAMED_KEY = re.compile(r"([\w.@-]{1,64})=(.+)", re.ASCII)


class Keys:
    """Only digests are compared, so the time of a comparison tells nothing of a key."""

    def __init__(self, settings: ServerSettings) -> None:
        """Raises StartupError."""
        self._tenants: dict[bytes, str] = {}
        self._named: set[bytes] = set()
        for number, key in enumerate(settings.api_key, 1):
            self._tenants.setdefault(_digest(key), f"key-{number}")
        for number, given in enumerate(settings.named_api_key, 1):
            named = _NAMED_KEY.fullmatch(given)
            if named is None or not named[2].strip("="):  # a bare key in base64 may end in `=`
                raise StartupError(
                    f"Value {number} of --named-api-key is not NAME=KEY; a name has up to 64 letters, digits "
                    "and signs of . _ @ -."
                )
            if self._tenants.setdefault(_digest(named[2]), named[1]) != named[1]:
                raise StartupError(f"The key of {named[1]} is another tenant's too; give each its own.")
            self._named.add(_digest(named[2]))
        self._admin = _digest(settings.admin_key) if settings.admin_key else None
        if self._admin in self._tenants:
            raise StartupError("--admin-key is also a client's key; give the operator another.")

    def tenant_of(self, request: web.Request) -> str | None:
        """The tenant of the call's key, or None if it has no valid key.

        A server without keys has one tenant, whose name is empty.
        """
        if not self._tenants:
            return ""
        return next((self._tenants[one] for one in offered_digests(request) if one in self._tenants), None)

    def owners(self, salt: bytes) -> dict[str, list[str]]:
        """For each tenant, the owners on disk whose responses it reads. It stores under the first.

        `key-1` may be another key after a restart, so a key with no name is known there by a salted, slow
        digest. It keeps its responses when it is given a name.
        """
        owners: dict[str, list[str]] = {} if self._tenants else {"": [""]}
        for digest, tenant in self._tenants.items():
            own = owners.setdefault(tenant, [])
            if digest in self._named and f"name:{tenant}" not in own:
                own.append(f"name:{tenant}")
            own.append(f"key:{hashlib.scrypt(digest, salt=salt, n=1 << 12, r=8, p=1, dklen=16).hex()}")
        return owners

    def visible_tenants(self, request: web.Request) -> list[str] | None:
        """The tenants whose names and figures this caller may see, or None if it may see them all."""
        if not self._tenants or self.is_admin(request):
            return None
        tenant = self.tenant_of(request)
        return [] if tenant is None else [tenant]

    def is_admin(self, request: web.Request) -> bool:
        return self._admin in offered_digests(request)


def offered_digests(request: web.Request) -> list[bytes]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    keys = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [_digest(key) for key in keys if key]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()

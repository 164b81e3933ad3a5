"""Tokens of the company's identity provider (JWTs), and this process's copy of the keys that sign them."""

import asyncio
import contextlib
import logging
import time
from typing import Any, NamedTuple

import aiohttp
import jwt

from warmroute.errors import Fault, RequestError
from warmroute.settings import JwtSettings

_log = logging.getLogger(__name__)

_REFRESH_S = 300.0  # a key that the provider has withdrawn works for this long
_MIN_FETCH_INTERVAL_S = 1.0  # since anyone can cause a fetch, with a token that names an unknown key
_TIMEOUT_S = 3.0
_CLOCK_SKEW_S = 60  # A token may seem to be issued this far in the future. Its expiry gets no such leeway.
_LONGEST_USER = 200


class Identity(NamedTuple):
    user: str
    tenants: list[str]  # the claim may be a list of groups


class IdentityProvider:
    def __init__(self, settings: JwtSettings) -> None:
        self.settings = settings
        self._keys: list[jwt.PyJWK] = []  # kept for as long as the provider is down
        self._fetch: asyncio.Task[None] | None = None
        self._next_refresh: asyncio.TimerHandle | None = None
        self._fetched_s = -_REFRESH_S  # when the last try ended
        self._is_down = False

    def refresh(self) -> asyncio.Task[None]:
        if self._fetch is None or self._fetch.done():
            self.close()
            self._fetch = asyncio.create_task(self._fetch_keys())
            self._next_refresh = asyncio.get_running_loop().call_later(_REFRESH_S, self.refresh)
        return self._fetch

    def close(self) -> None:
        if self._next_refresh:
            self._next_refresh.cancel()

    async def learn_key(self, token: str) -> None:
        """Fetches the provider's keys, but only if the token names a signing key that is not known yet."""
        with contextlib.suppress(jwt.PyJWTError):
            if not self._keys_for(token):
                await asyncio.shield(self.refresh())

    def verify(self, token: str) -> Identity:
        try:
            claims = self._claims(token)
        except jwt.PyJWTError as error:
            kind = type(error).__name__  # the library's message may quote the token's header
            raise RequestError(
                f"The token is not valid: {error}.", Fault.UNAUTHENTICATED, reason=kind
            ) from None
        user, tenants = _claim(claims, self.settings.user_claim), _claim(claims, self.settings.tenant_claim)
        if (
            type(user) not in (str, int)
            or not 0 < len(str(user)) <= _LONGEST_USER
            or not str(user).isprintable()
        ):
            raise RequestError(
                f"The token's `{self.settings.user_claim}` names no user.", Fault.UNAUTHENTICATED
            )
        names = tenants if isinstance(tenants, list) else [tenants]
        return Identity(str(user), [name for name in names if isinstance(name, str)])

    def _claims(self, token: str) -> dict[str, Any]:
        keys = self._keys_for(token)
        if not keys and self._is_down:  # a 401 would make the client give up on a token that may be good
            raise RequestError("The identity provider's signing keys cannot be read.", Fault.UNAVAILABLE)
        for key in keys:
            with contextlib.suppress(jwt.InvalidSignatureError):
                claims = jwt.decode(
                    token,
                    key,
                    algorithms=[key.algorithm_name],
                    issuer=self.settings.issuer,
                    audience=self.settings.audience,
                    leeway=_CLOCK_SKEW_S,
                    options={"require": ["exp"], "verify_sub": False},
                )
                if float(claims["exp"]) <= time.time():
                    raise jwt.ExpiredSignatureError("Signature has expired")
                return claims
        raise jwt.InvalidSignatureError("no key of the identity provider has signed it")

    def _keys_for(self, token: str) -> list[jwt.PyJWK]:
        key_id = jwt.get_unverified_header(token).get("kid")
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _fetch_keys(self) -> None:
        await asyncio.sleep(max(self._fetched_s + _MIN_FETCH_INTERVAL_S - time.monotonic(), 0))
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S), trust_env=True) as session,
                session.get(self.settings.jwks_url, raise_for_status=True) as response,
            ):
                keys = jwt.PyJWKSet.from_json(await response.text()).keys
        except Exception as error:  # a page that is not a key set can upset the parser in any way
            if not self._is_down:
                _log.error(
                    "jwks_url cannot be read, so known signing keys go on working: %s",
                    str(error) or repr(error),
                )
            self._is_down = True
        else:
            # With a symmetric key, whoever can read the set could sign.
            self._keys = [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]
            self._is_down = False
        self._fetched_s = time.monotonic()


def _claim(claims: dict[str, Any], name: str) -> Any:
    """A name with dots is tried as it is, since it may be a URL, and then as a path."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if isinstance(claims.get(first), dict) else None

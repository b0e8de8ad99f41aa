"""Checks the signed token with which a health record calls a CDS Hooks service."""

import asyncio
import heapq
import json
import math
import time
from pathlib import Path

import httpx
import jwt

from wardmesh.streams.ehr.fhir.client import trusting
from wardmesh.streams.ehr.settings import Caller, CdsSettings
from wardmesh.streams.errors import InputError

ALGORITHMS = [f"{kind}{bits}" for kind in ("ES", "RS", "PS") for bits in (256, 384, 512)]
"""Neither `none` nor one with a shared secret, which a public key could be passed off as."""
LONGEST_LIFE_S = 86400.0
"""Of a token. Each one's `jti` is remembered for as long as it lives."""
KEYS_S = (10.0, 3600.0)
"""A caller's keys are fetched no more often than the first, and no less often than the second."""
FETCH_S = 3.0
_MOST_KEY_BYTES = 1 << 20


class Unauthorized(Exception):
    """The text is for the caller."""


async def keys_of(caller: Caller, folder: Path) -> list[jwt.PyJWK]:
    where = caller.jwks_file or caller.jwks_url
    try:
        content = (
            (folder / caller.jwks_file).read_bytes() if caller.jwks_file else await _fetch(caller, folder)
        )
        keys = [
            each
            for each in jwt.PyJWKSet.from_dict(json.loads(content)).keys
            if each.key_type in ("EC", "RSA")
        ]
    except (OSError, httpx.HTTPError, TimeoutError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"{where}: the keys of {caller.issuer} cannot be had ({cause}); check it") from None
    except (ValueError, AttributeError, TypeError, RecursionError, jwt.PyJWTError):
        keys = []
    if not keys:
        raise InputError(f"{where}: it is no JWK Set with an RSA or EC key; get that of {caller.issuer}")
    return keys


async def _fetch(caller: Caller, folder: Path) -> bytes:
    content = b""
    async with (
        asyncio.timeout(FETCH_S),
        httpx.AsyncClient(verify=trusting(caller.ca_file, folder), trust_env=False) as client,
        client.stream("GET", caller.jwks_url or "") as response,
    ):
        async for piece in response.raise_for_status().aiter_bytes():
            if len(content := content + piece) > _MOST_KEY_BYTES:
                raise ValueError("too large")
    return content


class Callers:
    """Only the configured keys count. A token's own `jku` is never followed."""

    def __init__(self, settings: CdsSettings, folder: Path) -> None:
        self._callers, self._folder = {each.issuer: each for each in settings.callers}, folder
        self._keys: dict[str, tuple[float, list[jwt.PyJWK]]] = {}
        self._used: set[tuple[str, str]] = set()
        self._expiries: list[tuple[float, tuple[str, str]]] = []
        self.problems: dict[str, str] = {}
        """Why an issuer's keys could not be had."""

    async def check(self, authorization: str, audience: str) -> str:
        """Returns the issuer, or raises `Unauthorized`."""
        scheme, _, token = authorization.partition(" ")
        try:
            header, claims = (
                jwt.get_unverified_header(token),
                jwt.decode(token, options={"verify_signature": False}),
            )
        except (jwt.PyJWTError, RecursionError):
            header, claims = {}, {}
        if scheme.lower() != "bearer" or not claims:
            raise Unauthorized("send `Authorization: Bearer` with a JWT that the health record has signed")
        if not (isinstance(issuer := claims.get("iss"), str) and issuer in self._callers):
            raise Unauthorized("the token's `iss` is not among the node's callers")
        if header.get("alg") not in ALGORITHMS:
            raise Unauthorized("sign the token with a private key, as by ES384 or RS384")
        key = await self._key(issuer, header.get("kid"))
        try:
            # A caller's clock may be ahead, and `exp` bounds a token's life without `iat`.
            options = {"require": ["exp", "jti"], "verify_iat": False}
            claims = jwt.decode(token, key.key, [header["alg"]], options, audience=audience)  # type: ignore[arg-type]
        except jwt.InvalidAudienceError:
            raise Unauthorized(f"the token's `aud` must be {audience}") from None
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError) as error:
            raise Unauthorized(f"the token is not valid ({type(error).__name__})") from None
        self._use((issuer, claims["jti"]), float(claims["exp"]))
        return issuer

    async def _key(self, issuer: str, name: object) -> jwt.PyJWK:
        fetched, keys = self._keys.get(issuer, (-math.inf, []))
        known, caller = any(each.key_id == name for each in keys), self._callers[issuer]
        if time.monotonic() - fetched > KEYS_S[known and not caller.jwks_file]:
            self._keys[issuer] = time.monotonic(), keys
            try:
                self._keys[issuer] = time.monotonic(), (keys := await keys_of(caller, self._folder))
                self.problems.pop(issuer, None)
            except (
                InputError
            ) as error:  # Those that were fetched before still serve, but a removed file's do not.
                self.problems[issuer] = str(error)
                self._keys[issuer] = time.monotonic(), (keys := keys if caller.jwks_url else [])
        for each in keys:
            if each.key_id == name or (name is None and len(keys) == 1):
                return each
        raise Unauthorized("the node has no key of this issuer with the token's `kid`")

    def _use(self, token: tuple[str, str], expires: float) -> None:
        now = time.time()
        while self._expiries and self._expiries[0][0] < now:
            self._used.discard(heapq.heappop(self._expiries)[1])
        if expires > now + LONGEST_LIFE_S:
            raise Unauthorized("the token's `exp` is more than a day ahead")
        if token in self._used:
            raise Unauthorized("the token's `jti` has been used before; sign a new token for each call")
        self._used.add(token)
        heapq.heappush(self._expiries, (expires, token))

"""Requests to the hospital's FHIR server, with its token and its retries, and only to the configured hosts.

An address or an answer may hold a record, so an error names only the step, the host and the status.
"""

import asyncio
import io
import json
import random
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO, Any, Self

import httpx

from wardmesh.streams.ehr.fhir.smart import ClientKey
from wardmesh.streams.ehr.formats import MAX_RESOURCE_BYTES
from wardmesh.streams.ehr.settings import FhirSettings, is_loopback
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.text import require_plausible_size

TRIES = 5
FIRST_WAIT_S = 1.0
MOST_REDIRECTS = 5
LONGEST_WAIT_S = 86400.0
FHIR_JSON = "application/fhir+json"

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_REDIRECTS = (301, 302, 303, 307, 308)
_REMEDIES = {
    400: "it may not support a parameter",
    401: "check `client_id`, and that the server has the key that `wardmesh fhir key` prints",
    403: "ask its administrator to let this client read Patient, Encounter and Observation",
    404: "check `url` and `group`",
}


class ServerError(InputError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    status: int
    url: httpx.URL
    headers: httpx.Headers
    content: bytes

    @property
    def wait(self) -> float | None:
        """By Retry-After, which is in seconds or a date."""
        text = self.headers.get("retry-after", "").strip()
        until = _date(text)
        seconds = float(text) if text.isdecimal() else until and until - (self.time or time.time())
        return None if seconds is None else min(max(0.0, seconds), LONGEST_WAIT_S)

    @property
    def time(self) -> float | None:
        """On the server's clock."""
        return _date(self.headers.get("date", ""))

    def json(self) -> dict[str, Any]:
        """Empty unless it is a JSON object."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.content), dict):
                return found
        return {}


def trusting(ca_file: Path | None, folder: Path) -> ssl.SSLContext:
    """The system's authorities, or only those in the file."""
    try:
        return ssl.create_default_context(cafile=folder / ca_file if ca_file else None)
    except OSError as error:
        raise InputError(f"{ca_file}: {error.strerror}; name a PEM file of certificates") from None


class Server:
    """`types` are the resources to ask a token for."""

    def __init__(
        self, settings: FhirSettings, folder: Path, types: Sequence[str], tries: int = TRIES
    ) -> None:
        self.settings, self._folder, self.types, self._tries = settings, folder, types, tries
        self.base = httpx.URL(settings.url.rstrip("/") + "/")
        self._key = ClientKey(settings, folder) if settings.client_id else None
        self._token, self._renew_at = "", 0.0
        self._http = httpx.AsyncClient(
            verify=trusting(settings.ca_file, folder),
            proxy=settings.proxy,
            timeout=settings.timeout,
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    def at(self, path: str, parameters: Mapping[str, str] | None = None) -> httpx.URL:
        url = httpx.URL(f"{self.base}{path}")
        return url.copy_merge_params(parameters) if parameters else url

    def follow(self, reply: Reply, link: object, step: str) -> httpx.URL:
        """An address that the server gave, which may be relative."""
        with suppress(httpx.InvalidURL, ValueError):
            if isinstance(link, str) and link:
                return reply.url.join(link)
        raise ServerError(f"{step}: the server's answer lacks the address to go on with")

    async def request(
        self,
        step: str,
        url: httpx.URL,
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        form: bool = False,
        token: bool = True,
        into: IO[bytes] | None = None,
    ) -> Reply:
        """Raises `ServerError` unless it succeeds. A body that goes `into` a file may be of any size.

        `form` makes it the request for a token, whose assertion is new at each try.
        """
        failures = redirects = 0
        renewed = not (token and self._key)
        while True:
            self._require_allowed(url, step)
            sent = {"Accept": FHIR_JSON, **(headers or {}), **(await self._authorization() if token else {})}
            try:
                reply = await self._exchange(method, url, sent, form, into)
            except httpx.HTTPError as error:
                wait, failure = None, ServerError(f"{step}: {url.host} {_cause(error)}")
                if "certificate" in str(failure):
                    raise failure from None
            else:
                if reply.status < 300:
                    return reply
                if reply.status in _REDIRECTS and method == "GET" and redirects < MOST_REDIRECTS:
                    target, redirects = self.follow(reply, reply.headers.get("location"), step), redirects + 1
                    url, token = target, token and _origin(target) == _origin(url)
                    continue
                if reply.status == 401 and not renewed:
                    renewed, self._renew_at = True, 0.0
                    continue
                wait, failure = reply.wait, _refusal(step, reply, form)
                if reply.status not in _TRANSIENT:
                    raise failure
            failures += 1
            backoff = FIRST_WAIT_S * 2 ** (failures - 1) * random.uniform(0.5, 1)
            if failures < self._tries or (
                wait and self._tries > 1
            ):  # The next poll must not come early either.
                await asyncio.sleep(backoff if wait is None else wait)
            if failures >= self._tries:
                raise failure

    async def _exchange(
        self, method: str, url: httpx.URL, headers: dict[str, str], form: bool, into: IO[bytes] | None
    ) -> Reply:
        data = self._key.token_request(self._token_url, self._scope) if form and self._key else None
        async with self._http.stream(method, url, headers=headers, data=data) as response:
            memory = io.BytesIO()
            sink = into if into and response.status_code == 200 else memory
            sink.truncate(sink.seek(0))
            async for piece in response.aiter_bytes():
                sink.write(piece)
                require_plausible_size(Path(url.host), sink.tell(), response.num_bytes_downloaded)
                if memory.tell() > MAX_RESOURCE_BYTES:
                    raise ServerError(f"{url.host} sent an answer of over {MAX_RESOURCE_BYTES >> 20} MiB")
        return Reply(response.status_code, url, response.headers, memory.getvalue())

    async def _authorization(self) -> dict[str, str]:
        if self.settings.token_file:
            try:
                self._token = (
                    (self._folder / self.settings.token_file).read_text("utf-8-sig", "replace").strip()
                )
            except OSError as error:
                raise InputError(
                    f"{self.settings.token_file}: {error.strerror}; check `token_file`"
                ) from None
        elif not self._key:
            return {}
        elif time.monotonic() >= self._renew_at:
            await self._renew()
        if not re.fullmatch(r"[!-~]+", self._token):
            raise ServerError("the token is empty, or has characters that none can have")
        return {"Authorization": f"Bearer {self._token}"}

    async def _renew(self) -> None:
        settings, plain, found = self.settings, {"Accept": "application/json"}, dict[str, Any]()
        if not settings.token_url:
            step, url = (
                "finding SMART's token URL (or set `token_url`)",
                self.at(".well-known/smart-configuration"),
            )
            reply = await self.request(step, url, headers=plain, token=False)
            found = reply.json()
            self.follow(reply, found.get("token_endpoint"), step)
        self._token_url = settings.token_url or str(found["token_endpoint"])
        read = "rs" if "permission-v2" in str(found.get("capabilities")) else "read"
        self._scope = settings.scope or " ".join(f"system/{each}.{read}" for each in self.types)
        url, asked = self.base.join(self._token_url), time.monotonic()
        reply = await self.request(
            "getting a token", url, method="POST", headers=plain, form=True, token=False
        )
        granted = reply.json()
        lasts = (
            float(seconds) if re.fullmatch(r"\d+(\.\d+)?", seconds := str(granted.get("expires_in"))) else 300
        )
        self._token, self._renew_at = str(granted.get("access_token") or ""), asked + 0.8 * lasts

    def _require_allowed(self, url: httpx.URL, step: str) -> None:
        settings = self.settings
        if _origin(url) in map(_origin, map(httpx.URL, filter(None, (settings.url, settings.token_url)))):
            return
        name = url.netloc.decode("ascii", "replace")[:300]
        listed = {each.lower() for each in settings.hosts}
        if name not in listed and not (url.port is None and f"{name}:443" in listed):
            raise ServerError(
                f"{step}: the server sends the node to {name!r}, which it does not call; if that host is the "
                "hospital's, add it to `hosts` under [fhir], or else mend the server's public address"
            )
        if url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.host)):
            raise ServerError(f"{step}: the server sends the node to {name!r} without TLS; have it use https")


def _origin(url: httpx.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


def _date(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None


def _cause(error: httpx.HTTPError) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "shows a certificate that cannot be verified; name its authority as `ca_file`"
    if isinstance(error, httpx.TimeoutException):
        return "does not answer within `timeout`"
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return "cannot be reached; check `url` and `proxy`"
    return "broke off its answer"


def _refusal(step: str, reply: Reply, of_token: bool) -> ServerError:
    """With the codes of an OperationOutcome or of OAuth, but not their free text."""
    body = reply.json()
    issues = body["issue"] if isinstance(body.get("issue"), list) else []
    codes = [body.get("error"), *(each.get("code") for each in issues[:3] if isinstance(each, dict))]
    said = ", ".join(each for each in codes if isinstance(each, str) and re.fullmatch(r"[a-z_-]{3,30}", each))
    remedy = _REMEDIES.get(401 if of_token and reply.status < 404 else reply.status)
    parts = (
        f"{step}: {reply.url.host} answers {reply.status}",
        f" ({said})" * bool(said),
        f"; {remedy}" * bool(remedy),
    )
    return ServerError("".join(parts), reply.status)

"""An HTTP answer that is not the one we asked for, as an error that says who gave it."""

import re
from collections.abc import Iterable

from wardmesh.protocol.transport.causes import Cause, RouteError

Headers = Iterable[tuple[bytes, bytes]]


def values(headers: Headers, name: bytes) -> list[str]:
    """`name` is in lower case, as h11 gives it."""
    return [value.decode("latin-1") for key, value in headers if key == name]


def refusal(cause: Cause, status: int, headers: Headers) -> RouteError:
    server = "".join(f" from {plain_words(each)}" for each in values(headers, b"server")[:1])
    return RouteError(cause, f"HTTP {status}{server}")


def plain_words(text: str) -> str:
    """What a stranger wrote, made fit for a log and a terminal."""
    return re.sub(r"[^\w ./*-]", "", text, flags=re.ASCII)[:60]

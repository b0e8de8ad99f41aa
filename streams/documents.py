"""TOML files that people edit, read into pydantic models with one clear message for a mistake."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from wardmesh.streams.errors import InputError

MAX_DOCUMENT_BYTES = 8 << 20
_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


class Document(BaseModel):
    """A table of settings: immutable, and strict about keys so that a typo is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


D = TypeVar("D", bound=BaseModel)
MAX_NAME = 200
Listed = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
"""One value may stand for a list of it."""
Spelt = Annotated[str, BeforeValidator(lambda given: int(given) if isinstance(given, bool) else given)]
"""A value as text, where true is 1."""
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


def fold(text: str) -> str:
    """The form in which names and values are compared: letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def is_empty(value: object) -> bool:
    """For `exclude_if`: a key that is not in use changes no digest and no message."""
    return not value


def parse_duration(text: object) -> float:
    """Seconds from `7d`, `12h`, `1.5s` or a plain number of seconds."""
    if isinstance(text, int | float) and not isinstance(text, bool):
        return float(text)
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(ms|[wdhms]?)", str(text).strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a duration; write one such as 30s, 15m, 12h or 7d")
    return float(found[1]) * _UNITS[found[2] or "s"]


def spell_duration(seconds: float) -> str:
    """The shortest exact spelling that `parse_duration` reads back."""
    unit = next((unit for unit in "dhm" if seconds and seconds % _UNITS[unit] == 0), "s")
    return f"{seconds / _UNITS[unit]:.12g}{unit}"


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=100 * 365 * 86400)]


def validate(model: type[D], content: Mapping[str, Any], source: object) -> D:
    """Check `content`, which came from `source`, against `model`."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error, model)}") from None


def explain(error: ValidationError, *models: type[BaseModel], within: tuple[str, ...] = ()) -> str:
    """The place and the reason of one mistake."""
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = ".".join(str(step) for step in (*within, *first["loc"]))
    if first["type"] == "missing":
        reason = "this key is required; add it"
    elif first["type"] == "extra_forbidden":
        near = get_close_matches(str(first["loc"][-1]), [key for one in models for key in _keys(one)], n=1)
        reason = "unknown key; " + (f"did you mean {near[0]!r}?" if near else "remove it")
    else:
        reason = first["msg"].removeprefix("Value error, ")
    return f"{place}: {reason}" if place else reason


def load_toml(model: type[D], path: Path) -> D:
    """Read and check one TOML file."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path}: over {MAX_DOCUMENT_BYTES >> 20} MiB; is this the right file?")
        text = path.read_text(encoding="utf-8-sig")
        content = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}; {_remedy(text, str(error))}") from None
    return validate(model, content, path)


def _remedy(text: str, error: str) -> str:
    """Word processors and web pages put in characters that look like a space or a quote, and are none."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii() and not found.isalnum():
            name = unicodedata.name(found, "control character").lower()
            return f"the character there is a {name} (U+{ord(found):04X}); delete it, or type a plain one"
    return "correct it there"


def _keys(model: type[BaseModel]) -> list[str]:
    described = model.model_json_schema()
    tables = [described, *described.get("$defs", {}).values()]
    return [key for table in tables for key in table.get("properties", ())]

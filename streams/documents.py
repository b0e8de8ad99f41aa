"""TOML files that people edit, read into pydantic models with one clear message for a mistake."""

import re
import tomllib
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
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = ".".join(str(step) for step in first["loc"])
        if first["type"] == "missing":
            reason = "this key is required; add it"
        elif first["type"] == "extra_forbidden":
            near = get_close_matches(str(first["loc"][-1]), _keys(model), n=1)
            reason = "unknown key; " + (f"did you mean {near[0]!r}?" if near else "remove it")
        else:
            reason = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {place + ': ' if place else ''}{reason}") from None


def load_toml(model: type[D], path: Path) -> D:
    """Read and check one TOML file."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path}: over {MAX_DOCUMENT_BYTES >> 20} MiB; is this the right file?")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}; correct it there") from None
    return validate(model, content, path)


def _keys(model: type[BaseModel]) -> list[str]:
    described = model.model_json_schema()
    tables = [described, *described.get("$defs", {}).values()]
    return [key for table in tables for key in table.get("properties", ())]

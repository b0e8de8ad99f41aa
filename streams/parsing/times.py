"""Dates and times as people write them, read as microseconds since 1970 in UTC."""

import math
import re
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

from dateutil import parser

from wardmesh.streams.parsing.cells import Blanks, parse_number, spelling

NO_TIME = -(2**63)
"""What numpy reads as NaT."""
UNKNOWN_TIME = NO_TIME + 1
AMBIGUOUS_TIME = NO_TIME + 2

PLAIN_TIME = r"^[12]\d{3}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:[0-5]\d(\.\d{1,6})?)?)?$"

_is_plain = re.compile(PLAIN_TIME, re.IGNORECASE).match
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DAYS_BEFORE_1970 = {"spreadsheet": 25_569, "sas": 3_653, "stata": 3_653, "days": 0, "spss": 141_428}
"""Where each count starts."""
_SPSS_SECONDS = (1.1e10, 1.5e10)
"""From 1931 to 2058. As Unix time, in seconds or thousandths, no record could have such a count."""
_DAY_COUNTS = (10_000, 150_000)
"""In a spreadsheet from 1927 to 2310, which covers MIMIC's shifted years."""
_ELAPSED = 1e8
"""Fewer seconds than this, some three years, are a time since a study began, and only their order counts."""
_DAY = 86_400_000_000
_RECENT = 30 * 365 * _DAY
_ORDERS = ("day-first", "month-first")
_LONGEST = 64
_CLOCK = re.compile(
    r"(?:[ t,]+|(?<=\d{4}):|(?<=[a-z]{3}\d\d):)"
    r"(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,:](\d+))?)? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?$"
)
_DOTTED_CLOCK = re.compile(r"(?<=\w[-/.]\d\d)(\d\d)?[ -](\d\d?)\.(\d\d)\.(\d\d)(?!\d)")
"""As Oracle and Db2 write the time of day."""
_NUMERIC = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?")
_PACKED = re.compile(r"((?:19|2[0-2])\d\d[01]\d[0-3]\d)(\d{4}(?:\d\d)?)?([-+]\d{4})?(?:\.0)?")


def read_time(cell: object, blanks: Blanks, dates: str | None = None, unix: bool = True) -> int:
    """Microseconds since 1970, or one of the sentinels above.

    `dates` is as in the schema. `unix` says that if it is None, a count of seconds starts in 1970.
    """
    text = spelling(cell)
    if text in blanks:
        return NO_TIME
    try:
        return _parse(text, dates, unix) if len(text) <= _LONGEST else UNKNOWN_TIME
    except (ValueError, OverflowError):
        return UNKNOWN_TIME


def dates_possible(cell: object, blanks: Blanks) -> frozenset[str]:
    """The values of the schema's `dates` that suit this cell. Empty if it tells nothing."""
    text = spelling(cell)
    if text in blanks or len(text) > _LONGEST or _is_plain(text) or _PACKED.fullmatch(text):
        return frozenset()
    if numeric := _NUMERIC.match(text):
        return frozenset(filter(None, [_order_shown(int(numeric[1]), int(numeric[3]))]))
    if not math.isfinite(number := parse_number(text, ".")):
        return frozenset()
    now = _latest()
    counts = ("spreadsheet", "sas", "days", "seconds")
    return frozenset(dates for dates in counts if now - _RECENT < _from_count(number, dates) < now)


def _order_shown(first: int, second: int) -> str | None:
    return "day-first" if second <= 12 < first <= 31 else "month-first" if first <= 12 < second else None


def _latest() -> int:
    """No record is from later than this, in any time zone."""
    return _since_epoch(datetime.now(UTC)) + 2 * _DAY


def _parse(text: str, dates: str | None, unix: bool) -> int:
    if _is_plain(text):
        return _since_epoch(datetime.fromisoformat(text))
    if packed := _PACKED.fullmatch(text):
        return _since_epoch(datetime.fromisoformat(f"{packed[1]}T{packed[2] or '00'}{packed[3] or ''}"))
    if math.isfinite(number := parse_number(text, ".")):
        return _from_count(number, dates, unix)
    text = _DOTTED_CLOCK.sub(r"\1 \2:\3:\4", text)
    clock = _CLOCK.search(text)
    day = _day(text[: clock.start()] if clock else text, dates)
    return day + _time_of_day(clock) if clock and day != AMBIGUOUS_TIME else day


def _from_count(number: float, dates: str | None, unix: bool = False) -> int:
    if _DAY_COUNTS[0] <= number <= _DAY_COUNTS[1] and dates not in (*DAYS_BEFORE_1970, "seconds"):
        return AMBIGUOUS_TIME
    if dates in DAYS_BEFORE_1970 and abs(number) <= _DAY_COUNTS[1]:
        return round((number - DAYS_BEFORE_1970[dates]) * 86_400) * 1_000_000
    if _SPSS_SECONDS[0] < number < _SPSS_SECONDS[1] and dates not in ("sas", "stata", "seconds"):
        return round(number * 1000) * 1000 - DAYS_BEFORE_1970["spss"] * _DAY
    if abs(number) >= 1e20:
        return UNKNOWN_TIME
    # Time also comes in thousandths, millionths and billionths; as seconds those lie past the year 5000.
    while abs(number) >= 1e11:
        number /= 1000
    micros = round(number * 1e6)
    if dates in ("sas", "stata"):
        return micros - DAYS_BEFORE_1970[dates] * _DAY
    if dates == "seconds" or abs(number) < _ELAPSED:
        return micros
    # Taken for Unix time, the last ten years of SAS and Stata lie in the future.
    return micros if unix and micros < _latest() else AMBIGUOUS_TIME


@lru_cache(maxsize=1 << 14)
def _day(text: str, dates: str | None) -> int:
    numeric = _NUMERIC.fullmatch(text)
    if not numeric:
        return _named_day(text)
    first, second, last = int(numeric[1]), int(numeric[3]), int(numeric[4])
    if len(numeric[1]) == 4:
        return _since_epoch(date(first, second, last))
    year = last if len(numeric[4]) == 4 else datetime.strptime(numeric[4], "%y").year
    order = dates if dates in _ORDERS else _order_shown(first, second)
    if order is None and first != second and min(first, second) > 0 and max(first, second) <= 12:
        return AMBIGUOUS_TIME
    return _since_epoch(date(year, second, first) if order == "day-first" else date(year, first, second))


def _named_day(text: str) -> int:
    if month := re.fullmatch(r"(\d{4})[-/](\d\d?)", text):
        return _since_epoch(date(int(month[1]), int(month[2]), 1))
    if ":" in text or not re.search("[a-z]{3}", text):
        return _since_epoch(datetime.fromisoformat(text.upper()))
    # dateutil fills what the text lacks from its default, so only a whole date reads the same under two.
    readings = {
        parser.parse(text, default=datetime(n, n, n), ignoretz=True, dayfirst=True).date() for n in (1, 3)
    }
    if len(readings) > 1:
        raise ValueError("not a whole date")
    return _since_epoch(readings.pop())


def _time_of_day(clock: re.Match[str]) -> int:
    hours, minutes, seconds, fraction, half, zone_hours, zone_minutes = clock.groups("")
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
    if hour > 24 or int(minutes) > 59 or int(seconds or 0) > 60:
        raise ValueError("no such time")
    ahead = int(zone_hours or 0) * 60 + int(zone_hours[:1] + (zone_minutes or "0"))
    whole = (hour * 60 + int(minutes) - ahead) * 60 + int(seconds or 0)
    return whole * 1_000_000 + int(fraction[:6].ljust(6, "0"))


def _since_epoch(moment: date) -> int:
    exact = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    return (exact.replace(tzinfo=exact.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)

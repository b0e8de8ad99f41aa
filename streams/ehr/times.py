"""Both standards' times, as seconds since 1970. Either may stop at the year, the month or the day."""

import math
import re
from datetime import datetime, timedelta, timezone, tzinfo

_HL7 = re.compile(r"(\d{4})(\d\d)?(\d\d)?(?:(\d\d)(\d\d)?(\d\d(?:\.\d+)?)?)?(?:([-+])(\d\d):?(\d\d))?")
_DATE = re.compile(r"(\d{4})(?:-(\d\d))?(?:-(\d\d))?")
_MIDDLES = {4: "0701", 6: "15"}
_YEARS = range(1800, 3000)


def hl7_time(text: str, zone: tzinfo | None, *, latest: bool = False) -> float:
    """Raises ValueError. With `latest` a date stands for its last moment, so that nothing counts early."""
    if not (found := _HL7.fullmatch(text)):
        return iso_time(text, zone, latest=latest)
    year, month, day, hour, minute, second = found.groups()[:6]
    zone = hl7_offset(text) or zone
    if hour is None:
        return _of_date(year, month, day, zone, latest)
    start = datetime(int(year), int(month), int(day), tzinfo=zone)
    if int(hour) > 24 or int(minute or 0) > 59 or float(second or 0) >= 61:
        raise ValueError("no time of day")
    return _seconds(start + timedelta(hours=int(hour), minutes=int(minute or 0), seconds=float(second or 0)))


def hl7_offset(text: str) -> tzinfo | None:
    if not ((found := _HL7.fullmatch(text)) and found[7]):
        return None
    return timezone(int(f"{found[7]}1") * timedelta(hours=int(found[8]), minutes=int(found[9])))


def iso_time(text: str, zone: tzinfo | None, *, latest: bool = False) -> float:
    if len(text) <= 10:
        if not (found := _DATE.fullmatch(text)):
            raise ValueError("no date")
        return _of_date(found[1], found[2], found[3], zone, latest)
    moment = datetime.fromisoformat(text)
    return _seconds(moment if moment.tzinfo else moment.replace(tzinfo=zone))


def birth(text: str) -> float | None:
    """The start of that day in UTC, or the middle of a month or a year. NaN if it is unreadable."""
    if text in ("", '""'):
        return None
    digits = text[:10].replace("-", "") if text[4:5] == "-" else text[:8]
    try:
        return _seconds(datetime.fromisoformat(f"{digits}{_MIDDLES.get(len(digits), '')}T00+00"))
    except ValueError:
        return math.nan


def _of_date(year: str, month: str | None, day: str | None, zone: tzinfo | None, latest: bool) -> float:
    start = datetime(int(year), int(month or 1), int(day or 1), tzinfo=zone)
    length = timedelta(days=1 if day else 31 if month else 366, seconds=-1)
    return _seconds(start + length if latest and start.year in _YEARS else start)


def _seconds(moment: datetime) -> float:
    if moment.year not in _YEARS:
        raise ValueError("a placeholder, and no date")
    return moment.timestamp()

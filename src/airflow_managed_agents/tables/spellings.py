"""
Reads numbers, dates, times and durations as people type them, one value at a time.

Each reader returns ``None`` for what is none of its kind, and raises ``Misfit`` for what has two readings. pydantic
alone would take ``20300304`` for a timestamp, and dateutil would guess at ``03/04/2030`` and fill in missing parts.
"""

import re
from contextlib import suppress
from datetime import date
from decimal import Decimal

from airflow_managed_agents.tables.errors import Misfit

#: Part of a misfit's text. A failure file has no separator, so this is how its row keeps the doubt.
SEMICOLONS = "in a file with semicolons"

_OWN_WAY = "or read it with a BeforeValidator in row_type"
_NUMBER = re.compile(r"([-+]?)([0-9.,][0-9., ]*)([eE][-+]?[0-9]{1,3})?")
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789+-.,"}
_SAME_MARKS = str.maketrans("\u2212'\u2019\xa0\u2009\u202f", "-     ") | _FULL_WIDTH
#: As accountants write a negative number. ``12,-`` is none: it is 12 with no cents.
_NEGATIVE = re.compile(r"\((.*)\)|(.*[0-9])-")
_THOUSANDS_OR_NOT = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
#: Digits in groups of three, or as India groups them, and then a fraction behind another mark.
_DIGITS = re.compile(
    r"(?P<whole>[0-9]*|[1-9][0-9]{0,2}(?P<group>[., ])(?:[0-9]{3}(?P=group))*[0-9]{3}"
    r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3})"
    r"(?:(?!(?P=group))[.,](?P<fraction>[0-9]*))?"
)

_MONTHS = ("january", "february", "march", "april", "may", "june")
_MONTHS_BY_NAME = {
    name[:length]: number
    for number, name in enumerate((*_MONTHS, "july", "august", "september", "october", "november", "december"), 1)
    for length in (3, 4, 9)
}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
)
_TIME = re.compile(_CLOCK, re.ASCII)
_MOMENT = re.compile(rf"(?P<day>.{{6,30}}?)(?:(?:t|,? | at ){_CLOCK})?", re.ASCII)
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ]+(\d\d?|[a-z]+)[-/. ]+(\d\d?)|((?:19|2[01])\d\d)(\d\d)(\d\d)", re.ASCII)
_YEAR_LAST = re.compile(
    r"(\d\d?|[a-z]+)(?:st|nd|rd|th)?[-/. ]+(\d\d?|[a-z]+)(?:st|nd|rd|th)?[-/., ]+(\d{4}|\d\d)", re.ASCII
)
_UNCLEAR_DURATION = re.compile(r"[-+]?[\d.,]+|(.*[ ,d])?[-+]?\d+:\d+|[-+]?P[^T]*[YM].*", re.IGNORECASE)


def read_number(text: str, *, whole: bool = False, semicolons: bool = False) -> Decimal | None:
    """
    :param whole: An integer is wanted.
    :param semicolons: It comes from a file with semicolons, as spreadsheets write where a point marks thousands.
    """
    text = text.translate(_SAME_MARKS)
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not (found := _NUMBER.fullmatch(text)):
        return None
    sign, digits, exponent = found.groups("")
    if not exponent and _THOUSANDS_OR_NOT.fullmatch(digits) and ("," in digits or whole or semicolons):
        mark = "comma" if "," in digits else f"point, {SEMICOLONS}," if semicolons else "point"
        raise Misfit(
            f"has two readings, since its {mark} may mark thousands or decimals. Write it like 1250 or 1.25, {_OWN_WAY}"
        )
    if not (parts := _DIGITS.fullmatch(digits)) or not digits.strip(".,"):
        return None
    number = Decimal(f"{sign}{re.sub('[., ]', '', parts['whole'])}.{parts['fraction'] or ''}{exponent}")
    if whole and exponent and int(number.as_tuple().exponent) > 0:
        raise Misfit("may have lost digits, as when a spreadsheet shortens a long number. Write all of its digits")
    return number


def read_moment(text: str) -> str | None:
    """Return a date, with its time if it has one, in ISO 8601."""
    found = _MOMENT.fullmatch(_WEEKDAY.sub("", " ".join(text.lower().split())))
    if found and (day := _read_day(found["day"])):
        if not found["hour"]:
            return day.isoformat()
        return (clock := _clock(found)) and f"{day}T{clock}"
    if _NUMBER.fullmatch(text) and text.count(".") < 2:
        raise Misfit(
            f"is a number, which may count seconds, milliseconds or a spreadsheet's days. "
            f"Write it like 2030-03-04, {_OWN_WAY}"
        )
    return None


def read_time(text: str) -> str | None:
    return _clock(found) if (found := _TIME.fullmatch(" ".join(text.lower().split()))) else None


def read_duration(text: str) -> str:
    """pydantic reads the rest."""
    if _UNCLEAR_DURATION.fullmatch(text):
        raise Misfit(f"has no one length. Write it like 01:30:00 or PT90M, {_OWN_WAY}")
    return text


def is_number_or_date(text: str) -> bool:
    try:
        return read_number(text) is not None or read_moment(text) is not None
    except Misfit:
        return True


def _read_day(text: str) -> date | None:
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = filter(None, found.groups())
        orders = [(month, day)]
    elif found := _YEAR_LAST.fullmatch(text):
        first, second, year = found.groups()
        if len(year) == 2:
            raise Misfit(f"has two readings, since its year has two digits. Write it like 2030-03-04, {_OWN_WAY}")
        orders = [(first, second), (second, first)]
    else:
        return None
    readings = set()
    for month, day in orders:
        with suppress(ValueError):
            readings.add(date(int(year), _MONTHS_BY_NAME.get(month) or int(month), int(day)))
    if len(readings) > 1:
        raise Misfit(f"has two readings, with the day first or the month first. Write it like 2030-03-04, {_OWN_WAY}")
    return readings.pop() if readings else None


def _clock(found: re.Match[str]) -> str | None:
    hour, fraction, zone = int(found["hour"]), (found["fraction"] or "").rstrip("0"), found["zone"] or ""
    if found["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if found["half"] == "p" else 0)
    if len(fraction) > 6:
        raise Misfit("has nanoseconds, which a script's dates cannot hold. Round it, or make the field a str")
    zone = "Z" if zone.isalpha() else f"{zone}:00" if len(zone) == 3 else zone
    return f"{hour:02}:{found['minute']}:{found['second'] or '00'}{fraction and f'.{fraction}'}{zone}"

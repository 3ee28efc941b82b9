"""Dates and times in text, as regexes that Python, Arrow and llguidance read alike."""

import re

_FOURTH = "(0[48]|[2468][048]|[13579][26])"  # 04, 08, … 96
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = f"([0-9]{{2}}{_FOURTH}|{_FOURTH}00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"  # only those that the calendar has
HOUR, MINUTE = "([01][0-9]|2[0-3])", "[0-5][0-9]"

# ISO 8601, as JSON, pandas, Arrow and databases write it.
_CLOCK = rf"[T ]{HOUR}:{MINUTE}(:{MINUTE}(\.[0-9]+)?)?"
LOCAL_TIME = f"{DATE}({_CLOCK})?"
ZONED_TIME = f"{DATE}{_CLOCK}(Z| UTC| ?[+-]{HOUR}(:?{MINUTE})?)"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# The beginning of a date whose text sorts in another order than time does.
DAY_OR_MONTH_FIRST = (
    r"(?i:\d\d?[./-]\d\d?[./-]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d|{_MONTH} \d\d?,? \d{{4}})"
)
LIKE_A_DATE = rf"({DAY_OR_MONTH_FIRST}|\d{{4}}[./-]\d\d?[./-]\d)"  # the beginning of any date


def is_time(text: str) -> bool:
    return re.fullmatch(f"{LOCAL_TIME}|{ZONED_TIME}", text.replace("/", "-")) is not None

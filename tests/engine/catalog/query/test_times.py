"""Filters on dates and times, against Python's own."""

import operator
import re
from contextlib import suppress
from datetime import UTC, date, datetime

import pandas as pd
import pytest

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput
from hornbeam.engine.tables.dates import DATE

TIMES = pd.to_datetime(
    ["2023-12-31 23:30", "2024-01-01 09:59:59.5", "2024-01-01 10:00", "2024-01-01 12:00", None],
    format="ISO8601",
    utc=True,
)
FORMS = {
    "UTC": TIMES,
    "no zone": TIMES.tz_localize(None),
    "Tokyo, in nanoseconds": TIMES.tz_convert("Asia/Tokyo").as_unit("ns"),
    "pandas' CSV": [None if pd.isna(t) else str(t) for t in TIMES.tz_convert("America/St_Johns")],
    "SQL": ["0000-00-00" if pd.isna(t) else f"{t:%F %T.%f} UTC" for t in TIMES],
    "JSON": ["N/A" if pd.isna(t) else t.isoformat().replace("+00:00", "Z") for t in TIMES],
}


@pytest.fixture(scope="module")
def engine(rig):
    return rig()


def put(engine, values):
    tokens = [[40 + n] for n in range(len(values))]
    frame = pd.DataFrame({"id": range(len(values)), "token_ids": tokens, "added": values})
    engine.catalogs.put("items", frame)


def matching(engine, test):
    with suppress(NoLegalOutput):
        return {r.entry for r in engine.rank([5], catalog="items", filter={"added": test}).results}
    return set()


@pytest.mark.parametrize("form", FORMS)
def test_times_are_compared_as_times(engine, form):
    put(engine, FORMS[form])
    ten = datetime(2024, 1, 1, 10, tzinfo=UTC)
    operands = dict.fromkeys(["2024-01-01T10:00:00Z", "2024-01-01 05:00-05:00", ten], ten)
    operands |= dict.fromkeys(["2024-01-01", date(2024, 1, 1)], ten.replace(hour=0))
    for operand, moment in operands.items():
        for name in "lt", "le", "gt", "ge", "eq", "ne":
            expected = {n for n, time in enumerate(TIMES) if getattr(operator, name)(time, moment)}
            key = {"le": "$lte", "ge": "$gte"}.get(name, f"${name}")
            assert matching(engine, {key: operand}) == expected, (key, operand)


def test_dates_that_are_not_iso_are_refused_for_as_long_as_an_entry_has_one(engine):
    put(engine, ["2024-01-15", "01/02/2024"])
    with pytest.raises(InvalidRequest, match=r"filter.added.\$lt compares times.*'01/02/2024'"):
        matching(engine, {"$lt": "2024-02-01"})
    engine.catalogs.patch("items", [{"id": 1, "attributes": {"added": "2024-02-01"}}])
    assert matching(engine, {"$lt": "2024-02-01"}) == {0}
    for test in {"$lt": "31/01/2024"}, {"$gt": "Jan 5, 2024"}, "15/01/2024", {"$gt": "2024-1-1"}:
        with pytest.raises(InvalidRequest, match="write dates as 2024-01-31"):
            matching(engine, test)


def test_the_pattern_of_dates_is_the_calendar():
    def exists(*parts):
        with suppress(ValueError):
            return bool(date(*parts))
        return False

    days = [(2023, month, day) for month in range(14) for day in range(33)]
    for parts in days + [(year, 2, day) for year in range(10_000) for day in (28, 29)]:
        assert bool(re.fullmatch(DATE, "{:04}-{:02}-{:02}".format(*parts))) == exists(*parts)

"""The numbers in a schema. llguidance keeps them as doubles, and writes none beyond 64 bits."""

import math
from decimal import Context, Decimal
from typing import Any

from ...errors import quote
from .schema_keywords import Schema

_WIDEST = 9_200_000_000_000_000_000  # a round number just below 2^63
_DIGITS = 15  # decimal digits that a double always holds


class Inexact(Exception):
    def __init__(self, keyword: str, number: float) -> None:
        self.keyword = keyword
        self.problem = f"has {quote(number)}, which cannot be written exactly. Make it a string."


def check_constant(keyword: str, value: Any) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            check_constant(keyword, item)
    elif type(value) in (int, float) and not _is_exact(value):
        raise Inexact(keyword, value)


def rewrite_bounds(given: Schema, is_integer: bool) -> tuple[Schema, bool]:
    """Returns bounds that llguidance enforces correctly, and whether the range was narrowed."""
    bounds, is_narrowed = Schema(), False
    for keyword, inward in ("minimum", 1), ("maximum", -1):
        exclusive = f"exclusive{keyword.title()}"
        own = {name: given[name] for name in (keyword, exclusive) if name in given}
        if isinstance(own.get(exclusive), bool):  # as in draft 4
            own = {exclusive if own[exclusive] else keyword: own[keyword]} if keyword in own else {}
        for name, bound in own.items():
            # llguidance would take 0.99999999999999999 for less than 1, and 0 for more than 0.
            if (name == exclusive and not is_integer) or not _is_exact(bound):
                name, bound, is_narrowed = keyword, _within(name, bound, inward), True
            bounds[name] = (max if inward > 0 else min)(bound, bounds.get(name, bound))

    # With a maximum of 0.35, llguidance would allow 0.30 but not 0.3.
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    shorter = {cut for bound in bounds.values() for cut in _cuts(bound) if low <= cut <= high}
    if shorter and not is_integer:
        return {"anyOf": [bounds, {"enum": sorted(shorter)}]}, is_narrowed
    return bounds, is_narrowed


def _is_exact(number: float) -> bool:
    """Whether llguidance reads a number exactly. It divides the digits, as a double, by 10^n."""
    if not abs(number) <= _WIDEST:
        return False
    places = max(0, -int(Decimal(repr(number)).normalize().as_tuple().exponent))
    return places < 300 and float(Decimal(repr(number)).scaleb(places)) / 10**places == number


def _within(keyword: str, bound: float, inward: int) -> float:
    """Returns a slightly tighter bound that is exact. `inward` is 1 for a lower bound, else -1."""
    if abs(bound) >= 10**_DIGITS and bound * inward < 0:
        return -inward * (min(abs(bound), _WIDEST) // 1024 * 1024)
    context = Context(prec=_DIGITS, Emin=-8)  # with at most 22 places, which divide exactly
    step = context.next_plus if inward > 0 else context.next_minus
    if not abs(bound) < 10**_DIGITS:
        raise Inexact(keyword, bound)
    return float(step(Decimal(repr(bound))))


def _cuts(bound: float) -> list[float]:
    """Returns a bound's decimal truncations: 0, 0.3 and 0.35 for 0.357."""
    whole, _, fraction = f"{Decimal(repr(bound)):f}".partition(".")
    return [float(f"{whole}.{fraction[:digits]}") for digits in range(len(fraction))]

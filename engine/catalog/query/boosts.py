"""The `boost` of a ranking: from a request's JSON to the arrays that the search reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import limits
from ...arrays import Ints
from ...errors import InvalidRequest, quote
from ...jit.records import Struct
from ...plain import plain
from ..index.peaks import Boosts
from ..index.scans import Rule
from .scope import Scope

_TARGETS = ("entries", "filter", "attribute")


def read_boosts(specs: Sequence[Any], scope: Scope) -> Struct | None:
    """Returns a `Boosts` record, or None if there are no `specs`."""
    if not isinstance(specs, list | tuple) or len(specs) > limits.BOOSTS:
        raise InvalidRequest(f"boost must be a list of at most {limits.BOOSTS} items.", "boost")
    if not specs:
        return None
    rules: list[Rule] = []
    positions: list[Ints] = [np.empty(0, np.int32)]
    amounts, room = [np.empty(0)], limits.INLINE_ENTRIES
    for number, spec in enumerate(specs):
        target, value, by = _read(spec, f"boost[{number}]")
        path = f"boost[{number}].{target}"
        if target == "filter":
            rules.append((scope.filters.read(value, path), by))
        elif target == "attribute":
            if (kind := scope.filters.kind_of(value, path)) not in ("number", "boolean"):
                message = f"{path} needs numbers or booleans, and {quote(value)} holds {kind}s."
                raise InvalidRequest(message, "boost")
            rules.append((value, by))
        elif type(value) is not list or (room := room - len(value)) < 0:
            most = f"all boosts together may list {limits.INLINE_ENTRIES}"
            raise InvalidRequest(f"{path} must be a list of ids; {most}.", "boost")
        else:
            positions.append(scope.positions(value, path))
            amounts.append(np.full(len(positions[-1]), by))

    listed, places = np.unique(np.concatenate(positions), return_inverse=True)
    sums = np.bincount(places, np.concatenate(amounts), len(listed)).astype(np.float64)
    boosts = Struct(Boosts, listed=listed.astype(np.int32), amounts=sums)
    if rules:
        scans = scope.catalog.scans(scope.trie)
        terms = scans.terms(tuple(rules))
        boosts.set(terms=terms.records, peaks=scans.peaks(tuple(rules), terms, scope.filter))
        boosts.keep_alive(terms)
    return boosts


def _read(spec: Any, path: str) -> tuple[str, Any, float]:
    """Returns which of `_TARGETS` a boost has, that one's value, and `by`."""
    given = {k: v for k, v in spec.items() if v is not None} if isinstance(spec, Mapping) else {}
    targets = [key for key in _TARGETS if key in given]
    if len(targets) != 1 or given.keys() != {"by", *targets}:
        shape = "by, and one of entries, filter and attribute"
        raise InvalidRequest(f"{path} is {quote(spec)}; give an object with {shape}.", "boost")
    by = plain(given["by"])
    if type(by) not in (int, float) or not abs(by) <= limits.BOOST:
        span = f"between -{limits.BOOST} and {limits.BOOST}"
        raise InvalidRequest(f"{path}.by must be a number {span}, not {quote(by)}.", "boost")
    return targets[0], plain(given[targets[0]]), float(by)

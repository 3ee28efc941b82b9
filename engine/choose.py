"""One step of every search that has its rows, with one kernel call and one read-back for all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from .arrays import Ints
from .kernels.interface import Select
from .kernels.transfer import download
from .model.logits import Logits, gather
from .request import Request
from .search.ballot import Ballot, contest
from .search.candidates import Ranking


@dataclass(frozen=True)
class _Part:
    request: Request
    ballot: Ballot
    rows: Ints


def choose(rows: Mapping[Request, Ints], logits: Logits, select: Select) -> None:
    parts: list[_Part] = []
    for request, own_rows in rows.items():
        with request.guard():
            parts += _split(request, request.beam_rows(own_rows), logits.piece_rows)
    for sitting in _sittings(parts, logits.piece_rows):
        _rank(sitting, logits, select)

    parts = [part for part in parts if not part.request.error]
    arrays = iter(download([t for part in parts for t in part.ballot.tensors.values()]))
    pieces: dict[Request, list[Ranking]] = {}
    for part in parts:
        names = part.ballot.tensors
        found = dict(zip(names, islice(arrays, len(names)), strict=True))
        pieces.setdefault(part.request, []).append(part.ballot.ranking(found))
    counts = {part.request: part.ballot.demand.count for part in parts}
    for request, rankings in pieces.items():
        with request.guard():
            request.advance(Ranking.join(rankings, counts[request]))


def _split(request: Request, rows: Ints, most: int) -> list[_Part]:
    """A very wide request goes in pieces, unless a plugin has to see all its rows at once."""
    demand = request.search.demand()
    size = most if request.search.chain.treats_rows_independently else len(rows)
    runs = [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]
    return [_Part(request, Ballot(request.scorer, demand, run), rows[run]) for run in runs]


def _sittings(parts: list[_Part], most: int) -> Iterator[list[_Part]]:
    """Parts whose logits are held at the same time. Sparse ones sit apart from the others."""
    for sparse in False, True:
        sitting: list[_Part] = []
        size = 0
        for part in (part for part in parts if part.ballot.scorer.is_sparse == sparse):
            if sitting and size + len(part.rows) > most:
                yield sitting
                sitting, size = [], 0
            sitting.append(part)
            size += len(part.rows)
        if sitting:
            yield sitting


def _rank(parts: list[_Part], logits: Logits, select: Select) -> None:
    values, places = logits.take(np.concatenate([part.rows for part in parts]), _columns(parts))
    plain, plain_places, start = [], [], 0
    for part in parts:
        ballot, own = part.ballot, places[start : start + len(part.rows)]
        start += len(own)
        if (
            ballot.scorer.needs_own_values or not ballot.scorer.is_plain
        ) and not part.request.error:
            with part.request.guard():
                ballot.read(gather(values, own), select)
        if ballot.scorer.is_plain:
            plain.append(ballot)
            plain_places.append(own)
    if plain:
        keys = select(values, contest(plain, np.concatenate(plain_places)))
        sizes = [ballot.demand.count * len(ballot.demand.pools) for ballot in plain]
        for ballot, own_keys in zip(plain, keys.split_with_sizes(sizes), strict=True):
            ballot.accept(own_keys)


def _columns(parts: list[_Part]) -> Ints | None:
    """The only logits that a sparse sitting will read, if they are few."""
    masks = [part.ballot.mask for part in parts if part.ballot.mask]
    if not parts[0].ballot.scorer.is_sparse or len(masks) < len(parts):
        return None
    columns = np.unique(np.concatenate([mask.columns() for mask in masks]))
    return columns if len(columns) <= masks[0].vocab // 4 else None

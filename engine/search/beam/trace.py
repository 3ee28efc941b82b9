"""The search tree as it grew: noted in arrays during the step, and spelled out afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from ...arrays import NONE, Array, Bools, Floats, Ints
from ...results import TraceEnd, TraceNode, TraceStep
from ...tokenizer.vocabulary import Vocabulary
from .state import GOES_ON

PRUNED = 8  # shown at each step
_ENDINGS = ("", "end_token", "stop_string", "entry", "length", "length")
_ENDS: tuple[Literal["outscored", "no_legal_token", "search_stopped", "finished"], ...] = (
    "outscored",
    "no_legal_token",
    "search_stopped",
    "finished",
)


@dataclass(frozen=True)
class TraceRecord:
    """One step. The first three fields hold candidates."""

    kept: Array
    finished: Array
    pruned: Array
    ends: Ints  # for each beam of the step before: an index into `_ENDS`, or -1 if it lives on

    @classmethod
    def of(cls, candidates: Array, kept: Ints, stuck: Bools) -> Self:
        """`stuck` says which of the beams had no legal token."""
        is_finished = candidates["is_finished"]
        pruned = candidates[(candidates["beam_after"] == NONE) & ~is_finished]
        pruned = pruned[(-pruned["sum"]).argsort(kind="stable")[:PRUNED]]
        ends = stuck.astype(np.int8)
        for children, end in (candidates["is_chosen"], 2), (is_finished, 3), (kept, -1):
            ends[candidates["beam"][children]] = end
        return cls(candidates[kept], candidates[is_finished], pruned, ends)


def _pruning(candidate: Any) -> str:
    if candidate["is_chosen"]:
        return "search_stopped"
    if candidate["is_merged"]:
        return "merged"
    return "outscored" if candidate["goes_on"] or candidate["ending"] != GOES_ON else "illegal"


def spell_out(
    records: Sequence[TraceRecord], penalty: float, vocabulary: Vocabulary
) -> list[TraceStep]:
    def nodes(candidates: Array, reasons: Sequence[str | None], length: int = 0) -> list[TraceNode]:
        columns = (candidates[name].tolist() for name in ("beam", "token", "sum"))
        return [
            TraceNode(
                *(parent, token, vocabulary.label(token), total - float(sums[parent]), total),
                reason=reason,
                score=total / length ** float(penalty) if length else None,
            )
            for parent, token, total, reason in zip(*columns, reasons, strict=True)
        ]

    steps = []
    sums: Floats = np.zeros(1)
    for length, record in enumerate(records, 1):
        steps.append(
            TraceStep(
                nodes(record.kept, [None] * len(record.kept)),
                nodes(
                    record.finished,
                    [_ENDINGS[ending] for ending in record.finished["ending"]],
                    length,
                ),
                nodes(record.pruned, list(map(_pruning, record.pruned))),
                [TraceEnd(beam, _ENDS[end]) for beam, end in enumerate(record.ends) if end >= 0],
            )
        )
        sums = record.kept["sum"]
    return steps

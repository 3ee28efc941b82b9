"""Draws from a catalog, on the host and from the logits of the legal tokens alone.

Those are few beside the vocabulary. The draws are the same that `Edits` makes from whole rows.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Floats, Ints, offsets
from ..jit.decorators import compiled_without_gil, jit_helper
from ..kernels.cpu.select import least_kept, offer, sort_best_first
from ..kernels.cpu.threads import on_threads, thread_count, threads_for
from ..kernels.interface import NO_CANDIDATE
from ..state import Forest
from .noise import GOLDEN, LEAST, MOST, mix, row_key
from .table import Group, RowTable

_WORK_OF_A_TOKEN = 1000  # It takes about as long as this many multiply-adds.


class Drawn(NamedTuple):
    """Each group's best candidates, end to end."""

    keys: Ints  # as the selection kernel gives them
    logprobs: Floats  # the model's own
    drawn: Floats  # the log-probabilities that they were drawn with, for stochastic beams


class _Input(NamedTuple):
    rows: Array
    groups: Array
    key_bounds: Ints  # [groups + 1]
    lists: Ints
    logits: Floats  # of the tokens in `lists`
    log_totals: Floats  # by row
    vocab: int


def draw_from_lists(
    forest: Forest, table: RowTable, logits: Floats, log_totals: Floats, vocab: int
) -> Drawn:
    rows, bounds = table.rows, offsets(table.groups["count"])
    lengths, count = rows["list_stop"] - rows["list_start"], int(bounds[-1])
    threads = threads_for(_WORK_OF_A_TOKEN * int(lengths.sum()), thread_count())
    out = Drawn(np.full(count, NO_CANDIDATE), *np.zeros((2, count), np.float32))
    noisy, shifts = np.empty((threads, lengths.max(initial=0)), np.float32), log_totals.copy()
    given = _Input(rows, table.groups, bounds, table.lists, logits, log_totals, vocab)
    _draw(forest, given, noisy, shifts, out)
    return out


@compiled_without_gil
def _draw(forest: Forest, given: _Input, noisy: Array, shifts: Floats, out: Drawn) -> None:
    """`noisy` is scratch memory. A row's shift turns its tempered logits into the draw's logs."""
    on_threads(_draw_share, len(noisy), (forest, given, noisy, shifts, out))


@jit_helper
def _draw_share(
    thread: int, forest: Forest, given: _Input, noisy: Array, shifts: Floats, out: Drawn
) -> None:
    for number in range(thread, len(given.groups), len(noisy)):
        group, first = given.groups[number], given.key_bounds[number]
        heap = out.keys[first : given.key_bounds[number + 1]]
        for at in range(group.first_row, group.stop_row):
            shifts[at] = _offer_row(forest, given, group, at, noisy[thread], heap)
        sort_best_first(heap)
        temperature = forest.requests[group.request_index].sampling.temperature
        for rank, key in enumerate(heap):
            if key != NO_CANDIDATE:  # So far it names a place in its row's list, not a token.
                beam, place = divmod(~key & 0xFFFFFFFF, given.vocab)
                at = group.first_row + beam
                row = given.rows[at]
                logit = given.logits[row.list_start + place]
                heap[rank] -= given.lists[row.list_start + place] - place
                out.logprobs[first + rank] = logit - given.log_totals[at]
                out.drawn[first + rank] = logit / temperature - shifts[at]


@jit_helper
def _offer_row(
    forest: Forest, given: _Input, group: Group, at: int, noisy: Floats, heap: Ints
) -> np.float32:
    """Offers each legal token with its perturbed value, and returns the row's shift."""
    row, request = given.rows[at], forest.requests[group.request_index]
    sampling, logits = request.sampling, given.logits[row.list_start : row.list_stop]
    peak, mass = np.float32(-np.inf), 0.0
    for logit in logits:
        peak = max(peak, logit / sampling.temperature)
    for logit in logits[: len(logits) * sampling.is_stochastic]:  # A sample needs only the order.
        mass += math.exp(logit / sampling.temperature - peak)
    shift = np.float32(peak + math.log(mass or 1.0))
    if math.isnan(given.log_totals[at]):
        return shift

    sample = row.beam if sampling.is_stochastic else group.number
    key, best = row_key(sampling.seed, request.length, sample), np.float32(-np.inf)
    for place, token in enumerate(given.lists[row.list_start : row.list_stop]):
        bits = float(mix(key + token * GOLDEN))
        uniform = np.float32(min(max(abs(bits) * LEAST, LEAST), MOST))
        noisy[place] = (
            logits[place] / sampling.temperature - shift - math.log(-math.log1p(-uniform))
        )
        best = max(best, noisy[place])

    node = forest.nodes[row.node]
    for place in range(len(logits)):
        value = noisy[place]
        if sampling.is_stochastic:  # as in `condition_on_parents`
            gap = math.log(-math.expm1(value - best)) - value + (node.perturbed - node.drawn)
            value = row.sum - (gap if gap > 20 else math.log1p(math.exp(gap)))
        if value >= least_kept(heap):
            offer(heap, value, (at - group.first_row) * given.vocab + place)
    return shift

"""From a table of rows to each group's best candidates: the head, the edits and the kernel.

`launch` does not wait for the device. `collect` does, with one read-back for the whole table.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..arrays import NONE, Array, Bools, Floats, Ints
from ..kernels.interface import Normalize, Select, SelectionTable, Support
from ..kernels.reference import supported_tokens
from ..kernels.transfer import Download, upload
from ..model.logits import Logits
from ..state import EDITS, LOGPROBS, LOGPROBS_AND_EDITS, PLAIN, SPARSE, Forest
from .boundary import Boundaries, ending_tokens
from .candidates import read_candidates
from .draws import draw_from_lists
from .edits import Edits, RunPlugins
from .offers import Offers
from .pieces import cut_into_pieces
from .support import find_support
from .table import RowTable, listed_indices

_CANDIDATE_SIZE = 8  # Until it is read, a candidate takes about as much memory as so many logits.


@dataclass(frozen=True)
class Top:
    """Each row's likeliest tokens by the model's own values: [rows, n]."""

    tokens: Ints
    logprobs: Floats


@dataclass(frozen=True)
class Findings:
    """What a selection brings back from the device."""

    table: RowTable
    candidates: Array  # The table's groups say where their own are.
    # For the ALL_LEGAL rows, which come first: the logit of each token in `table.lists`, and what
    # to subtract from a row's logits to get log-probabilities.
    listed_logits: Floats
    log_totals: Floats
    reported: slice  # the rows that `top` covers
    top: Top
    edited: slice  # the rows that `best` covers
    best: Floats  # the best value that the edits left

    def top_of(self, rows: slice, count: int) -> Top:
        rows = _within(rows, self.reported)
        return Top(self.top.tokens[rows, :count].copy(), self.top.logprobs[rows, :count].copy())

    def stuck(self, rows: slice) -> Bools:
        """Returns which of one request's rows have no legal token."""
        own = self.table.rows[rows]
        stuck: Bools = (own["list_start"] >= 0) & (own["list_start"] == own["list_stop"])
        if self.edited.start <= rows.start < self.edited.stop:
            stuck = self.best[_within(rows, self.edited)] == -np.inf
        elif own["mask"][0] >= 0:
            stuck = np.count_nonzero(self.table.masks[own["mask"]], axis=1) == 0
        return stuck


@dataclass
class _Readings:
    """What is still on the device: a tensor from each piece that has such rows."""

    keys: list[Tensor] = field(default_factory=list)
    logprobs: list[Tensor] = field(default_factory=list)  # for each key; NaN where not wanted
    drawn: list[Tensor] = field(default_factory=list)  # the same, if there are stochastic beams
    top_tokens: list[Tensor] = field(default_factory=list)
    top_logprobs: list[Tensor] = field(default_factory=list)
    narrowed: list[Tensor] = field(default_factory=list)  # for each edited row
    best: list[Tensor] = field(default_factory=list)
    listed_logits: list[Tensor] = field(default_factory=list)
    log_totals: list[Tensor] = field(default_factory=list)
    offered_tokens: list[Tensor] = field(default_factory=list)
    offered_values: list[Tensor] = field(default_factory=list)

    def download(self) -> Download:
        return Download([tensor for kind in vars(self).values() for tensor in kind])

    def receive(self, download: Download) -> dict[str, Array]:
        """Returns each field's tensors as one array on the host."""
        arrays = iter(download.wait())
        return {
            name: _joined(list(islice(arrays, len(tensors)))) if tensors else _EMPTY
            for name, tensors in vars(self).items()
        }


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


_EMPTY: Array = np.empty(0, np.float32)


@dataclass(frozen=True)
class _Piece:
    rows: slice  # of the table
    group_bounds: Ints  # these two as in `SelectionTable`
    counts: Ints
    are_consecutive: bool  # Its rows are one run among the logits.
    is_sparse: bool  # Its rows have one of the sparse treatments.


class Selection:
    """One table's selection, in flight. Its rows go in pieces if not all their logits fit."""

    def __init__(self, forest: Forest, table: RowTable, offers: Offers | None, vocab: int) -> None:
        self._forest, self._table, self._offers, self._vocab = forest, table, offers, vocab
        self._ending_tokens = ending_tokens(forest, table.request_indices)
        # The requests are sorted by treatment, so each kind of work is one run of rows.
        starts = table.treatment_rows
        self._all_legal = slice(0, starts[PLAIN])
        self._reported = slice(starts[LOGPROBS], starts[EDITS])
        self._edited = slice(starts[LOGPROBS_AND_EDITS], starts[SPARSE])
        self._read_whole = slice(starts[LOGPROBS], starts[SPARSE])  # reported, edited or both
        self._has_stochastic_beams = self._edited.start < self._edited.stop and bool(
            forest.requests["sampling"]["is_stochastic"][table.request_indices].any()
        )
        self._draws_from_lists = self._edited == slice(0, len(table.rows)) and bool(
            forest.requests["sampling"]["draws_from_list"][table.request_indices].all()
        )
        if self._draws_from_lists:  # The device treats such rows as it does those of a ranking.
            table.rows["normalize"] = Normalize.ALL
            self._all_legal, self._edited = self._edited, slice(0, 0)
            self._reported = self._read_whole = self._edited
            self._has_stochastic_beams = False
        self._readings, self._listed = _Readings(), 0

    def launch(self, logits: Logits, select: Select, run_plugins: RunPlugins) -> None:
        table, most = self._table, self._piece_rows(logits)
        pieces, self._run_rows, counts, self._run_bounds = cut_into_pieces(
            self._forest.requests, table.row_bounds, table.rows, table.groups, most
        )
        start = first_run = 0
        for stop, stop_run, *flags in pieces.tolist():
            bounds = self._run_rows[first_run : stop_run + 1] - start
            piece = _Piece(slice(start, stop), bounds, counts[first_run:stop_run], *flags)
            self._launch_piece(piece, logits, select, run_plugins)
            start, first_run = stop, stop_run
        self._download = self._readings.download()

    def collect(self) -> Findings:
        table, rows, groups = self._table, self._table.rows, self._table.groups
        read = self._readings.receive(self._download)
        if self._draws_from_lists:
            return self._draw(read["listed_logits"], read["log_totals"])
        runs = self._run_bounds, self._run_rows
        candidates = read_candidates(groups, *runs, read["keys"], read["logprobs"], self._vocab)
        if len(read["drawn"]):  # These are the same candidates, with the draw's values.
            again = read_candidates(groups, *runs, read["keys"], read["drawn"], self._vocab)
            candidates["drawn"] = again["logprob"]
        if len(read["narrowed"]):
            edited = rows[self._edited]
            np.maximum.at(groups["unseen"], edited["group"], read["narrowed"] + edited["sum"])
        if self._offers:
            offered = read["offered_tokens"], read["offered_values"]
            candidates = self._offers.add_to(candidates, table, *offered)
        return Findings(
            table,
            candidates,
            read["listed_logits"],
            read["log_totals"],
            self._reported,
            Top(read["top_tokens"], read["top_logprobs"]),
            self._edited,
            read["best"],
        )

    def _piece_rows(self, logits: Logits) -> int:
        """Returns how many rows fit the room for logits, together with the copies made of them."""
        # The copies are the rows to edit, the model's own log-probabilities, and the draw's.
        copies = sum(rows.start < rows.stop for rows in (self._edited, self._reported))
        copies += self._has_stochastic_beams
        if not copies:
            return logits.piece_rows
        # A group's candidates are kept from each piece. With millions of them, as under hundreds
        # of stop tokens, more pieces would take more memory than they save.
        kept = len(self._table.rows) * int(self._table.groups["count"].max()) * _CANDIDATE_SIZE
        least = min(1 + kept // (logits.piece_rows * self._vocab), logits.piece_rows)
        return max(least, logits.piece_rows // (1 + copies))

    def _draw(self, logits: Floats, log_totals: Floats) -> Findings:
        table, everything = self._table, self._all_legal
        keys, own, drawn = draw_from_lists(self._forest, table, logits, log_totals, self._vocab)
        # Each group is one run.
        runs = np.arange(len(table.groups) + 1), table.groups["first_row"].astype(np.int64)
        candidates = read_candidates(table.groups, *runs, keys, own, self._vocab)
        again = read_candidates(table.groups, *runs, keys, drawn, self._vocab)
        candidates["drawn"] = again["logprob"]
        top = Top(*np.empty((2, everything.stop, 0), np.float32))
        return Findings(table, candidates, _EMPTY, _EMPTY, everything, top, self._edited, _EMPTY)

    def _launch_piece(
        self, piece: _Piece, logits: Logits, select: Select, run_plugins: RunPlugins
    ) -> None:
        rows, readings = self._table.rows[piece.rows], self._readings
        reported, edited = _within(self._reported, piece.rows), _within(self._edited, piece.rows)
        support, whole = None, _within(self._read_whole, piece.rows)
        if rows["has_support"].any():
            support = find_support(self._forest, rows)
        # The kernel keeps to a row's support by itself. Rows that are read whole must be masked.
        needs_mask = support is not None and whole.start < whole.stop
        values, places = logits.take(
            rows["logits"],
            self._needed_columns(rows, support, piece.is_sparse),
            # These change logits in place, so no two rows may then share theirs.
            distinct=needs_mask or edited.start < edited.stop or self._ending_tokens is not None,
            are_consecutive=piece.are_consecutive,
        )
        if support and needs_mask:
            inside = supported_tokens(support.of(whole), self._vocab, values.device)
            values[whole].masked_fill_(~inside, -math.inf)
        table = SelectionTable(
            rows=places,
            sums=rows["sum"],
            normalize=rows["normalize"],
            mask_rows=rows["mask"],
            masks=self._table.masks,
            list_starts=rows["list_start"],
            list_stops=rows["list_stop"],
            lists=self._table.lists,
            group_bounds=piece.group_bounds,
            counts=piece.counts.clip(max=1) if self._draws_from_lists else piece.counts,
            support=support,
        )

        own = drawn = None
        if reported.start < reported.stop:
            own = logits.gather(values, places[reported]).log_softmax(1)
            self._read_top(own)
        if self._ending_tokens is not None:
            boundaries = Boundaries(self._forest, rows, self._ending_tokens)
            boundaries.fold(values)
            if own is not None:
                boundaries.fold(own, reported.start)
        if edited.start < edited.stop:
            table, drawn = self._edit(rows, values, table, edited, run_plugins)
        if self._offers and edited.start < edited.stop:
            sources = [(values, slice(0, len(rows))), (own, reported), (drawn, edited)]
            self._read_offers(self._offers, values, piece.rows.start, sources)

        selected = select(values, table)
        readings.keys.append(selected.keys)
        if self._reported.start < self._reported.stop:
            readings.logprobs.append(self._at_keys(selected.keys, table, own, reported))
        if self._has_stochastic_beams:
            readings.drawn.append(self._at_keys(selected.keys, table, drawn, edited))
        if count := _within(self._all_legal, piece.rows).stop:
            readings.log_totals.append(selected.totals[:count])
            self._read_listed(rows[:count], values, places[:count])

    def _read_listed(self, rows: Array, values: Tensor, places: Ints) -> None:
        indices = listed_indices(rows, self._table.lists, places.astype(np.int64), values.shape[1])
        # A request's first samples share one list, which an earlier piece may have read.
        indices = indices[self._listed - int(rows[0]["list_start"]) :]
        self._listed += len(indices)
        self._readings.listed_logits.append(values.take(upload([indices], values.device)[0]))

    def _read_offers(
        self,
        offers: Offers,
        values: Tensor,
        first_row: int,
        sources: list[tuple[Tensor | None, slice]],
    ) -> None:
        """Gathers the offers' values from each source, which covers a slice of the piece's rows."""
        rows, tokens = offers.locate(values, first_row)
        columns: list[Tensor] = []
        for source, covered in sources:
            if source is None:
                columns.append(columns[0])
            else:  # A row that the source does not cover gets a value that nobody reads.
                columns.append(source[(rows - covered.start).clamp(0, len(source) - 1), tokens])
        self._readings.offered_tokens.append(tokens)
        self._readings.offered_values.append(torch.stack(columns, 1))

    def _read_top(self, own: Tensor) -> None:
        wanted = self._forest.requests["sampling"]["top_logprobs"][self._table.request_indices]
        top = own.topk(min(int(wanted.max()), self._vocab))
        self._readings.top_tokens.append(top.indices)
        self._readings.top_logprobs.append(top.values)

    def _edit(
        self, rows: Array, values: Tensor, table: SelectionTable, edited: slice, run: RunPlugins
    ) -> tuple[SelectionTable, Tensor | None]:
        """Edits rows in place. Returns the kernel's table without those rows' masks, which have
        been applied, and the result of `Edits.draw`.
        """
        legal = np.array([table.mask_rows, table.list_starts, table.list_stops])

        def with_legal(columns: Ints) -> SelectionTable:
            return replace(
                table, mask_rows=columns[0], list_starts=columns[1], list_stops=columns[2]
            )

        edits = Edits(self._forest, rows[edited], values[edited])
        edits.process(with_legal(legal[:, edited]), run)
        self._readings.narrowed.append(edits.narrow())
        self._readings.best.append(values[edited].amax(1))
        drawn = edits.draw(self._table.groups["number"][rows["group"][edited]])
        legal[:, edited] = NONE
        return with_legal(legal), drawn

    def _needed_columns(self, rows: Array, support: Support | None, is_sparse: bool) -> Ints | None:
        """Returns the only columns of logits that these rows read, or None if those are many."""
        table, others = self._table, rows[~rows["has_support"]] if support else rows
        if len(others) and not (is_sparse and (others["normalize"] == Normalize.LEGAL).all()):
            return None
        words = np.bitwise_or.reduce(table.masks[others["mask"][others["mask"] >= 0]], axis=0)
        is_read = np.unpackbits(words.view(np.uint8), count=self._vocab, bitorder="little")
        if len(listed := others[others["list_start"] >= 0]):
            is_read[table.lists[listed[0]["list_start"] : listed[-1]["list_stop"]]] = 1
        if support:
            is_read[support.tokens] = 1
        columns = np.flatnonzero(is_read.view(np.bool_))
        return columns if len(columns) <= self._vocab // 4 else None

    def _at_keys(
        self, keys: Tensor, table: SelectionTable, values: Tensor | None, rows: slice
    ) -> Tensor:
        """Looks up each key in `values`, which cover `rows` of `table`. Other keys get NaN."""
        found = torch.full(keys.shape, torch.nan, dtype=torch.float32, device=keys.device)
        if values is not None:
            first_rows = table.group_bounds[:-1].repeat(table.counts)
            wanted = slice(*first_rows.searchsorted([rows.start, rows.stop]))
            (firsts,) = upload([(first_rows[wanted] - rows.start) * self._vocab], keys.device)
            places = (~keys[wanted] & 0xFFFFFFFF) + firsts
            found[wanted] = values.take(places.clamp(max=values.numel() - 1))
        return found


def _within(rows: slice, run: slice) -> slice:
    """Returns those of `rows` that lie in `run`, counted from its start."""
    size = run.stop - run.start
    start, stop = rows.start - run.start, rows.stop - run.start
    return slice(min(max(start, 0), size), min(max(stop, 0), size))

"""From a table of rows to each group's best candidates: the head, the edits and the kernel.

`launch` does not wait for the device. `collect` does, with one read-back for the whole table.
"""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..arrays import NONE, Array, Bools, Floats, Ints
from ..kernels.interface import Select, SelectionTable
from ..kernels.transfer import Download, upload
from ..model.logits import Logits
from ..state import EDITS, LOGPROBS, LOGPROBS_AND_EDITS, SPARSE, Forest
from .boundary import Boundaries
from .candidates import read_candidates
from .edits import Edits, RunPlugins
from .pieces import cut_into_pieces
from .table import RowTable

BEST = -1  # in place of a probe's token: whichever is the row's best


@dataclass(frozen=True)
class Probes:
    """Tokens whose values are wanted whatever their rank, sorted by their row in the table."""

    rows: Ints
    tokens: Ints


NO_PROBES = Probes(np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass(frozen=True)
class Probed(Probes):
    values: Floats  # what the token would add to its beam's sum
    logprobs: Floats  # the model's own, if its request reports them
    drawn: Floats  # what a stochastic beam would draw it with


@dataclass(frozen=True)
class Top:
    """Each row's likeliest tokens by the model's own values: [rows, n]."""

    tokens: Ints
    logprobs: Floats


@dataclass(frozen=True)
class Findings:
    table: RowTable
    candidates: Array  # The table's groups say where their own are.
    probed: Probed
    reported: slice  # the rows that `top` covers
    top: Top
    edited: slice  # the rows that `best` covers
    best: Floats  # the best value that the edits left

    def top_of(self, rows: slice, count: int) -> Top:
        rows = _within(rows, self.reported)
        return Top(self.top.tokens[rows, :count].copy(), self.top.logprobs[rows, :count].copy())

    def stuck(self, rows: slice) -> Bools:
        """Which of one request's rows have no legal token."""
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
    probe_tokens: list[Tensor] = field(default_factory=list)
    probe_values: list[Tensor] = field(default_factory=list)
    probe_logprobs: list[Tensor] = field(default_factory=list)
    probe_drawn: list[Tensor] = field(default_factory=list)

    def download(self) -> Download:
        return Download([tensor for kind in vars(self).values() for tensor in kind])

    def receive(self, download: Download) -> list[Array]:
        """Each field's tensors, joined, in the order of the fields."""
        kinds, arrays = vars(self).values(), iter(download.wait())
        return [_joined(list(islice(arrays, len(kind)))) if kind else _EMPTY for kind in kinds]


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


_EMPTY: Array = np.empty(0, np.float32)


@dataclass(frozen=True)
class _Piece:
    rows: slice  # of the table
    group_bounds: Ints  # these two as in `SelectionTable`
    counts: Ints
    are_consecutive: bool  # whether its rows are, among the logits


class Selection:
    """One table's selection, in flight. Its rows go in pieces if not all their logits fit."""

    def __init__(
        self,
        forest: Forest,
        table: RowTable,
        probes: Probes,
        vocab: int,
        ending_tokens: Ints | None,
    ) -> None:
        """`ending_tokens` are those of the requests that sum their ends, if any does."""
        self._forest, self._table, self._probes, self._vocab = forest, table, probes, vocab
        self._ending_tokens = ending_tokens
        # The requests are sorted by treatment, so each kind of work is one run of rows.
        starts = table.treatment_rows
        self._reported = slice(starts[LOGPROBS], starts[EDITS])
        self._edited = slice(starts[LOGPROBS_AND_EDITS], starts[SPARSE])
        self._has_stochastic_beams = self._edited.start < self._edited.stop and bool(
            forest.requests["is_stochastic"][table.request_indices].any()
        )
        self._readings = _Readings()

    def launch(self, logits: Logits, select: Select, run_plugins: RunPlugins) -> None:
        table = self._table
        pieces, self._run_rows, counts, self._run_bounds = cut_into_pieces(
            self._forest.requests, table.row_bounds, table.rows, table.groups, logits.piece_rows
        )
        start = first_run = 0
        for stop, stop_run, are_consecutive in pieces.tolist():
            bounds = self._run_rows[first_run : stop_run + 1] - start
            piece = _Piece(slice(start, stop), bounds, counts[first_run:stop_run], are_consecutive)
            self._launch_piece(piece, logits, select, run_plugins)
            start, first_run = stop, stop_run
        self._download = self._readings.download()

    def collect(self) -> Findings:
        table, rows, groups = self._table, self._table.rows, self._table.groups
        readings = self._readings.receive(self._download)
        keys, logprobs, drawn, top_tokens, top_logprobs, narrowed, best, *probed = readings
        runs = self._run_bounds, self._run_rows
        candidates = read_candidates(groups, *runs, keys, logprobs, self._vocab)
        if len(drawn):  # The same candidates, with these in place of the model's own values.
            again = read_candidates(groups, *runs, keys, drawn, self._vocab)
            candidates["drawn"] = again["logprob"]
        if len(narrowed):
            edited = rows[self._edited]
            np.maximum.at(groups["unseen"], edited["group"], narrowed + edited["sum"])
        return Findings(
            table,
            candidates,
            Probed(self._probes.rows, *probed),
            self._reported,
            Top(top_tokens, top_logprobs),
            self._edited,
            best,
        )

    def _launch_piece(
        self, piece: _Piece, logits: Logits, select: Select, run_plugins: RunPlugins
    ) -> None:
        rows, readings = self._table.rows[piece.rows], self._readings
        reported, edited = _within(self._reported, piece.rows), _within(self._edited, piece.rows)
        is_sparse = piece.rows.start >= self._table.treatment_rows[SPARSE]
        values, places = logits.take(
            rows["logits"],
            self._legal_columns(rows) if is_sparse else None,
            # These change logits in place, so no two rows may then share theirs.
            distinct=edited.start < edited.stop or self._ending_tokens is not None,
            are_consecutive=piece.are_consecutive,
        )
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
            counts=piece.counts,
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

        selected = select(values, table)
        readings.keys.append(selected.keys)
        if self._reported.start < self._reported.stop:
            readings.logprobs.append(self._at_keys(selected.keys, table, own, reported))
        if self._has_stochastic_beams:
            readings.drawn.append(self._at_keys(selected.keys, table, drawn, edited))
        if len(self._probes.rows):
            self._probe(
                piece.rows, values, places, selected.totals, [(own, reported), (drawn, edited)]
            )

    def _read_top(self, own: Tensor) -> None:
        most = int(self._forest.requests["top_logprobs"][self._table.request_indices].max())
        top = own.topk(min(max(most, 0), self._vocab))
        self._readings.top_tokens.append(top.indices)
        self._readings.top_logprobs.append(top.values)

    def _edit(
        self, rows: Array, values: Tensor, table: SelectionTable, edited: slice, run: RunPlugins
    ) -> tuple[SelectionTable, Tensor | None]:
        """Returns the table that is left for the kernel, since edited rows have had their masks.
        And what `Edits.draw` does.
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

    def _legal_columns(self, rows: Array) -> Ints | None:
        """The only logits that sparse rows will read, if they are few."""
        table, listed = self._table, rows[rows["list_start"] >= 0]
        words = np.bitwise_or.reduce(table.masks[rows["mask"][rows["mask"] >= 0]], axis=0)
        is_legal = np.unpackbits(words.view(np.uint8), count=self._vocab, bitorder="little")
        if len(listed):
            is_legal[table.lists[listed[0]["list_start"] : listed[-1]["list_stop"]]] = 1
        columns = np.flatnonzero(is_legal)
        return columns if len(columns) <= self._vocab // 4 else None

    def _at_keys(
        self, keys: Tensor, table: SelectionTable, values: Tensor | None, rows: slice
    ) -> Tensor:
        """Each key's place in `values`, which are for these `rows` of `table`; else NaN."""
        found = torch.full(keys.shape, torch.nan, device=keys.device)
        if values is not None:
            first_rows = table.group_bounds[:-1].repeat(table.counts)
            wanted = slice(*first_rows.searchsorted([rows.start, rows.stop]))
            (firsts,) = upload([(first_rows[wanted] - rows.start) * self._vocab], keys.device)
            places = (~keys[wanted] & 0xFFFFFFFF) + firsts
            found[wanted] = values.take(places.clamp(max=values.numel() - 1))
        return found

    def _probe(
        self,
        piece: slice,
        values: Tensor,
        places: Ints,
        totals: Tensor,
        sources: list[tuple[Tensor | None, slice]],
    ) -> None:
        """`sources` are those of `Probed.logprobs` and `Probed.drawn`, each with its rows."""
        here = slice(*self._probes.rows.searchsorted([piece.start, piece.stop]))
        asked, wanted = self._probes.rows[here] - piece.start, self._probes.tokens[here]
        rows, logit_rows, tokens = upload(
            [asked, places[asked], wanted.astype(np.int64)], values.device
        )
        if (wanted == BEST).any():
            tokens = torch.where(tokens == BEST, values.argmax(1)[logit_rows], tokens)
        found, readings = values[logit_rows, tokens] - totals[rows], self._readings
        readings.probe_tokens.append(tokens)
        readings.probe_values.append(found)
        targets = readings.probe_logprobs, readings.probe_drawn
        for target, (source, own) in zip(targets, sources, strict=True):
            if source is None:
                target.append(found)
            else:  # Other rows get values that nobody reads.
                target.append(source[(rows - own.start).clamp(0, len(source) - 1), tokens])


def _within(rows: slice, run: slice) -> slice:
    """Those of `rows` that lie in `run`, counted from its start."""
    size = run.stop - run.start
    start, stop = rows.start - run.start, rows.stop - run.start
    return slice(min(max(start, 0), size), min(max(stop, 0), size))

"""Beam search, greedy search or sampling, as Python sees it: how it begins, what it keeps outside
the compiled step, and what it has found.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ... import limits
from ...arrays import NONE, Array, Floats, Ints
from ...cache.nodes import History, Paths
from ...errors import InvalidRequest
from ...jit.records import Struct
from ...params import Params
from ...processors.chain import Chain
from ...processors.mask import Mask
from ...state import BEAM, EDITS, LOGPROBS, LOGPROBS_AND_EDITS, Forest, Hooks
from ..base import BeamSnapshot, Search
from ..offers import Offers
from ..selection import Findings, Top
from ..table import RowTable
from . import rules
from .coverage import Coverage
from .endings import Endings, first_of_each, hashes
from .state import CUT_OFF, END_TOKEN, HYPOTHESIS, LENGTH
from .step import cut_short
from .trace import TraceRecord


class Generation(Search):
    def __init__(
        self,
        params: Params,
        chain: Chain,
        endings: Endings,
        history: Ints,
        bias: rules.LogitBias | None,
        seed: int | None,
    ) -> None:
        """`history` is what comes before the output."""
        self.params, self.chain, self.endings = params, chain, endings
        self.tops: list[Top] = []  # by step, then by beam
        self.records: list[TraceRecord] = []
        self._was_cut = False
        self._first_scores: Tensor | None = None
        # Keeping beams for progress toward a phrase would spoil a draw.
        self._seeks_goals = chain.has_goals and params.uses_beams and not params.stochastic_beams
        self._coverage = _coverage(params, chain, endings)
        has_offers = self._seeks_goals or self._coverage is not None

        groups = rules.group_count(params)
        self._finished = np.empty(params.widths[-1] if params.uses_beams else groups, HYPOTHESIS)
        self._finished_counts = np.zeros(groups, np.int32)
        own = rules.beam_rules(params, chain, has_offers)
        own.set(finished=self._finished, finished_counts=self._finished_counts)

        sampling = rules.sampling_rules(params, chain, has_offers, seed)
        sampling.set(contenders=_contenders(params, chain, endings))
        if bias:
            sampling.set(bias_tokens=bias.tokens, bias_values=bias.values)
        if params.repetition_penalty not in (None, 1):
            sampling.set(prompt_tokens=np.unique(history).astype(np.int32))

        output = rules.output_rules(params, chain)
        self.length_penalty = float(output.record["length_penalty"])
        reports = params.logprobs is not None or params.trace
        hooks = Struct(
            Hooks,
            has_masks=chain.has_masks,
            has_plugins=chain.has_plugins,
            keeps_rows_together=not chain.treats_rows_independently,
            has_offers=has_offers,
            follows_steps=chain.has_states or endings.reads_texts or reports,
        )
        beams = np.zeros(params.max_rows, BEAM)
        super().__init__(
            own, beams, reserved_slots=len(beams), output=output, sampling=sampling, hooks=hooks
        )
        if chain.trie:
            self.state.set(catalog=chain.trie.state)
            self.state.record["catalog"]["begins_late"] = chain.trie_begins_late

    def begin(self, forest: Forest, request_index: int, history: History) -> None:
        super().begin(forest, request_index, history)
        self._follow_late_trie(forest)

    def live(self) -> Array:
        return self._beams[: self.state.record["beam_count"]].copy()

    def finished(self) -> Array:
        """Returns the hypotheses group by group, best first."""
        counts = self._finished_counts
        if len(counts) == 1:
            return self._finished[: counts[0]].copy()
        size = len(self._finished) // len(counts)
        return self._finished[(np.arange(size) < counts[:, None]).ravel()]

    def generated(self) -> Ints:
        """Returns the tokens of each live beam: [beams, length]."""
        return self.history.paths(self.live()["node"]).tokens

    def snapshot(self) -> BeamSnapshot:
        return BeamSnapshot(self.live(), self.finished())

    def restrict(self, mask: Mask) -> None:
        self.chain.restrict(mask)

    def apply(self, scores: Tensor, beams: slice) -> Tensor:
        if self.length:
            return self.chain.apply(scores, beams)
        # All samples begin with the prompt's row. Plugins see it once, however many pieces ask.
        if self._first_scores is None:
            self._first_scores = self.chain.apply(scores, beams)
        return self._first_scores

    def offers(self, table: RowTable, at: int) -> Offers:
        if self.chain.forced is not None:
            return Offers(np.empty(0, np.int64), np.empty(0, np.int64))
        pairs = [self.chain.offers()] if self._seeks_goals else []
        pairs += [self._coverage.offers()] if self._coverage else []
        return Offers.of(table, at, *map(np.concatenate, zip(*pairs, strict=True)))

    def review(self, candidates: Array) -> None:
        self.endings.review(candidates)
        if self._seeks_goals and self.chain.forced is None:
            candidates["distance"] = self.chain.distances(candidates["beam"], candidates["token"])
        if self._coverage and self.chain.forced is None:
            self._coverage.review(candidates)

    def follow(self, forest: Forest, findings: Findings, at: int, candidates: Array) -> None:
        chosen = np.flatnonzero(candidates["beam_after"] != NONE)
        kept = chosen[candidates["beam_after"][chosen].argsort()]
        first, stop = findings.table.row_bounds[at : at + 2].tolist()
        beams = slice(first, first + int(findings.table.rows[stop - 1]["beam"]) + 1)  # a row each
        if self.params.logprobs is not None:
            self.tops.append(findings.top_of(beams, self.params.logprobs))
        if self.params.trace:
            self.records.append(TraceRecord.of(candidates, kept, findings.stuck(beams)))
        self._first_scores = None
        if len(kept):
            self.endings.advance(candidates, kept)
            if self._coverage and self.chain.forced is None:
                self._coverage.advance(candidates)
            self.chain.advance(candidates["beam"][kept], candidates["token"][kept], self.generated)
            self._follow_late_trie(forest)

    def _follow_late_trie(self, forest: Forest) -> None:
        if self.chain.trie_begins_late:
            forest.nodes["trie_node"][self.live()["node"]] = self.chain.trie_nodes()

    def cut_short(self, forest: Forest, request_index: int) -> None:
        texts = self.endings.texts(int(self.state.record["beam_count"]))
        cut_short(forest, request_index, self.endings.at_limit(texts), hashes(texts))
        self._was_cut = True

    def outputs(self) -> tuple[Array, Paths]:
        """Returns the hypotheses to report, beams best first and samples in their order, with
        their paths.
        """
        found = self.finished()
        if self.params.beam_groups > 1:  # Groups may find the same output, which is returned once.
            found = found[np.lexsort((-found["score"], found["ending"] == CUT_OFF))]
            keys: Sequence[object] = found["text"].tolist()
            if not self.chain.merges_texts:
                keys = [row.tobytes() for row in self.history.paths(found["node"]).tokens]
            found = found[first_of_each(keys)]
        found = found[: self.params.output_count]
        paths = self.history.paths(found["node"])
        if self.params.stochastic_beams:  # They hold their perturbed values.
            lengths = paths.lengths - self.chain.ends_at_boundary * (found["ending"] == END_TOKEN)
            found["score"] = paths.sums / np.maximum(lengths, 1) ** self.length_penalty
        return found, paths

    def own_logprobs(self, paths: Paths) -> Floats | None:
        """Returns the model's own value for each token of these paths, if the steps kept it."""
        treatment = int(self.state.record["sampling"]["treatment"])
        if treatment in (LOGPROBS, LOGPROBS_AND_EDITS):
            return paths.logprobs
        has_forced = (
            self.chain.bounds.forced_first is not None or self.chain.forced_last is not None
        )
        if treatment == EDITS or has_forced or (self.params.uses_beams and self.params.renormalize):
            return None
        if not self.params.uses_beams:
            return paths.logprobs
        steps = paths.logprobs.copy()  # Plain beams keep their sums so far.
        steps[:, 1:] -= paths.logprobs[:, :-1]
        return steps

    def proven(self, outputs: Array) -> int | None:
        """Counts the leading outputs that nothing that was discarded could have beaten."""
        params = self.params
        frequency, presence = params.frequency_penalty, params.presence_penalty
        sums_fall = self.chain.only_lowers_scores and frequency >= 0 and presence + frequency >= 0
        seeks_best = params.uses_beams and params.beam_groups == 1 and not params.stochastic_beams
        if not (seeks_best and sums_fall) or any(c.is_narrowed for c in self.chain.constraints):
            return None
        # What a full cache has cut short is no output that the request asked for.
        is_whole = outputs["ending"] < (LENGTH if self._was_cut else CUT_OFF)
        is_proven = is_whole & (outputs["score"] >= self._own.record["bound"])
        return len(outputs) if is_proven.all() else int(is_proven.argmin())


def _contenders(params: Params, chain: Chain, endings: Endings) -> Ints:
    by_step = rules.contenders(params, chain, endings.has_stops)
    if params.uses_beams and (most := params.beam_groups * max(by_step)) > limits.CANDIDATES:
        raise InvalidRequest(
            f"A step would rank {most} candidates; the limit is {limits.CANDIDATES}. Lower "
            "beam_width, or use fewer stop_token_ids.",
            "beam_width",
        )
    return np.array(by_step, np.int32)


def _coverage(params: Params, chain: Chain, endings: Endings) -> Coverage | None:
    """Where the texts outnumber the beams, their usual spellings compete as a catalog's entries
    do. That is not done beside a draw or required phrases, which have their own use for the beams.
    """
    if not (chain.merges_texts and params.uses_beams and params.beam_groups == 1):
        return None
    most = max(params.widths)
    if not (params.stochastic_beams or chain.has_goals):
        most = max(most, limits.FEW_TEXTS)
    for constraint in chain.constraints:
        if outputs := constraint.outputs(most):
            return Coverage(outputs, endings.pieces, chain.bounds.end_tokens)
    return None

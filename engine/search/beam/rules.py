"""A request's parameters and processors, written into the record that compiled code reads."""

import math
import secrets

import numpy as np

from ...arrays import NONE, Ints
from ...params import Params
from ...processors.chain import Chain
from ...state import (
    EDITS,
    LOGPROBS,
    LOGPROBS_AND_EDITS,
    PLAIN,
    SPARSE,
    STOP_BY_HEURISTIC,
    STOP_WHEN_FULL,
    STOP_WHEN_SURE,
    State,
)
from ..noise import signed

_EARLY_STOPPING = {False: STOP_BY_HEURISTIC, True: STOP_WHEN_FULL, "never": STOP_WHEN_SURE}
_SECOND_CHOICES = 32  # that a sample draws, for when a stop string would break a constraint


def write_search(state: State, params: Params, chain: Chain, has_stops: bool, steers: bool) -> None:
    """If it `steers`, it offers candidates of its own, and keeps beams for them."""
    bounds = chain.bounds
    if params.uses_beams:
        groups, widths = params.beam_groups, [w // params.beam_groups for w in params.widths]
        # So many that the width stays full even if every beam's best candidates end.
        spare = max(2, 1 + len(bounds.end_tokens)) + 2 * (has_stops or chain.merges_texts)
    else:
        groups, widths = params.output_count, [1]
        may_be_unusable = has_stops or chain.merges_texts or chain.ends_without_token
        spare = _SECOND_CHOICES if may_be_unusable else 1
    ends_in_token = chain.trie is not None and chain.trie.scores_end and not chain.ends_at_boundary
    length_penalty = params.length_penalty
    if length_penalty is None:  # A catalog's entries rank by their probability, as in a ranking.
        length_penalty = 0 if chain.trie else 1
    # An entry may end with any end token. They count as one, unless an edit may tell them apart.
    has_edits = chain.has_states or bool(params.logit_bias)
    sums_ends = ends_in_token and len(bounds.end_tokens) > 1 and not has_edits
    state.refer(widths=np.array(widths, np.int32), end_tokens=bounds.end_tokens.astype(np.int32))
    state.set(
        keeps_beams=True,
        group_count=groups,
        max_rows=params.max_rows,
        spare=spare,
        is_sampling=not params.uses_beams,
        is_stochastic=params.stochastic_beams,
        length_penalty=length_penalty,
        diversity_penalty=params.diversity_penalty,
        early_stopping=_EARLY_STOPPING[
            (params.early_stopping or False) if params.uses_beams else True
        ],
        min_tokens=bounds.min_tokens,
        max_tokens=bounds.max_tokens,
        longest=min(bounds.max_tokens, chain.longest or bounds.max_tokens),
        forced_first=NONE if bounds.forced_first is None else bounds.forced_first,
        forced_last=NONE if chain.forced_last is None else chain.forced_last,
        is_closed=chain.closed,
        ends_without_token=chain.ends_without_token,
        merges_texts=chain.merges_texts,
        has_phrases=steers,
        has_probes=steers,
        ends_at_boundary=chain.ends_at_boundary,
        sums_ends=sums_ends or chain.ends_at_boundary,
        tokens_around=(bounds.forced_first is not None) + ends_in_token,
        has_masks=chain.has_masks,
        has_plugins=chain.has_plugins,
        keeps_rows_together=not chain.treats_rows_independently,
        beam_count=1,
        bound=-math.inf,
    )
    if chain.closers is not None:
        state.refer(closers=chain.closers)
    if chain.trie:
        chain.trie.attach(state)
        state.set(trie_begins_late=chain.trie_begins_late)


def write_scoring(
    state: State, params: Params, chain: Chain, history: Ints, steers: bool, seed: int | None
) -> None:
    """`history` is what comes before the output."""
    beams, top_k = params.uses_beams, max(params.top_k or 0, 0)
    draws = params.stochastic_beams or (not beams and params.temperature > 0)
    narrows = (beams or draws) and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
    repetition_penalty = params.repetition_penalty or 1
    penalizes = repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    edits = bool(params.logit_bias or penalizes or chain.has_plugins or narrows or draws)
    edits |= beams and (params.temperature not in (0, 1) or steers)
    # At width 1 and in a draw, the sum is the model's own, which edits would otherwise lose.
    if params.logprobs is not None or draws or (edits and not beams):
        treatment = LOGPROBS_AND_EDITS if edits else LOGPROBS
    elif edits:
        treatment = EDITS
    else:
        is_sparse = beams and params.renormalize and chain.closed and not chain.ends_at_boundary
        treatment = SPARSE if is_sparse else PLAIN

    seed = secrets.randbits(63) if draws and seed is None else seed or 0
    state.set(
        treatment=treatment,
        renormalize=bool(params.renormalize),
        temperature=params.temperature or 1,
        draws=draws,
        seed=signed(seed),
        narrows=narrows,
        top_k=top_k if narrows and top_k < chain.bounds.vocab else 0,
        top_p=params.top_p if narrows else 1,
        log_min_p=math.log(params.min_p) if narrows and params.min_p else -math.inf,
        top_logprobs=NONE if params.logprobs is None else params.logprobs,
        repetition_penalty=repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
    )
    if bias := params.logit_bias:
        values = np.fromiter(bias.values(), np.float32)
        state.refer(bias_tokens=np.fromiter(bias, np.int32), bias_values=values)
    if repetition_penalty != 1:
        state.refer(prompt_tokens=np.unique(history).astype(np.int32))

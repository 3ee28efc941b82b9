"""A request's parameters and processors, written into the records that compiled code reads."""

import math
import secrets
from typing import NamedTuple

import numpy as np

from ...arrays import NONE, Floats, Ints
from ...jit.records import Struct
from ...params import Params
from ...processors.chain import Chain
from ...state import EDITS, LOGPROBS, LOGPROBS_AND_EDITS, PLAIN, SPARSE, OutputRules, SamplingState
from ..noise import signed
from .state import STOP_BY_HEURISTIC, STOP_WHEN_FULL, STOP_WHEN_SURE, BeamState

_EARLY_STOPPING = {False: STOP_BY_HEURISTIC, True: STOP_WHEN_FULL, "never": STOP_WHEN_SURE}
_SECOND_CHOICES = 32  # tokens that a sample draws, in case a stop string breaks a constraint


class LogitBias(NamedTuple):
    tokens: Ints  # int32
    values: Floats  # float32


def group_count(params: Params) -> int:
    """Each sample is a group of its own, with a width of 1."""
    return params.beam_groups if params.uses_beams else params.output_count


def contenders(params: Params, chain: Chain, has_stops: bool) -> list[int]:
    """Returns how many candidates each group chooses from, by step."""
    if not params.uses_beams:
        # An entry may end too soon for `min_tokens`, or for another constraint.
        ends_too_soon = chain.ends_without_token and (chain.bounds.min_tokens or chain.has_states)
        may_be_unusable = has_stops or chain.merges_texts or ends_too_soon
        return [_SECOND_CHOICES if may_be_unusable else 1]
    # The width must stay full even if every beam's best candidates end, and even if the earlier
    # diverse groups penalize all they can.
    spare = max(2, 1 + len(chain.bounds.end_tokens)) + 2 * (has_stops or chain.merges_texts)
    return [width * (spare + (params.beam_groups - 1) * width) for width in _widths(params)]


def beam_rules(params: Params, chain: Chain, reserves_beams: bool) -> Struct:
    """Returns a `BeamState` that lacks only its arrays of hypotheses."""
    most = chain.bounds.max_tokens
    early_stopping = (params.early_stopping or False) if params.uses_beams else True
    return Struct(
        BeamState,
        widths=np.array(_widths(params), np.int32),
        diversity_penalty=params.diversity_penalty,
        early_stopping=_EARLY_STOPPING[early_stopping],
        longest=min(most, chain.longest or most),
        is_closed=chain.closed,
        ends_without_token=chain.ends_without_token,
        merges_texts=chain.merges_texts,
        reserves_beams=reserves_beams,
        bound=-math.inf,
    )


def output_rules(params: Params, chain: Chain) -> Struct:
    bounds = chain.bounds
    ends_in_token = chain.trie is not None and chain.trie.scores_end and not chain.ends_at_boundary
    length_penalty = params.length_penalty
    if length_penalty is None:  # A catalog's entries rank by their probability, as in a ranking.
        length_penalty = 0 if chain.trie else 1
    # An entry may end with any end token. They count as one, unless an edit may tell them apart.
    has_edits = chain.has_states or bool(params.logit_bias)
    sums_ends = ends_in_token and len(bounds.end_tokens) > 1 and not has_edits
    rules = Struct(
        OutputRules,
        end_tokens=bounds.end_tokens.astype(np.int32),
        min_tokens=bounds.min_tokens,
        max_tokens=bounds.max_tokens,
        forced_first=NONE if bounds.forced_first is None else bounds.forced_first,
        forced_last=NONE if chain.forced_last is None else chain.forced_last,
        tokens_around=(bounds.forced_first is not None) + ends_in_token,
        sums_ends=sums_ends,
        length_penalty=length_penalty,
    )
    if chain.closers is not None:
        rules.set(closers=chain.closers, ends_at_boundary=True, sums_ends=True)
    return rules


def sampling_rules(params: Params, chain: Chain, has_offers: bool, seed: int | None) -> Struct:
    """Returns a `SamplingState` that lacks only its arrays."""
    beams, top_k = params.uses_beams, max(params.top_k or 0, 0)
    draws = params.stochastic_beams or (not beams and params.temperature > 0)
    narrows = (beams or draws) and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
    repetition_penalty = params.repetition_penalty or 1
    penalizes = repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    needs_whole_rows = bool(params.logit_bias or penalizes or chain.has_plugins or narrows)
    edits = needs_whole_rows or draws
    has_lists = chain.trie is not None and not chain.trie_begins_late
    edits |= beams and (params.temperature not in (0, 1) or has_offers)
    # At width 1 and in a draw, the sum is the model's own, which edits would otherwise lose.
    if params.logprobs is not None or draws or (edits and not beams):
        treatment = LOGPROBS_AND_EDITS if edits else LOGPROBS
    elif edits:
        treatment = EDITS
    else:
        is_sparse = beams and params.renormalize and chain.closed and not chain.ends_at_boundary
        has_support = has_lists and chain.trie and chain.trie.has_support
        treatment = SPARSE if is_sparse or has_support else PLAIN

    seed = secrets.randbits(63) if draws and seed is None else seed or 0
    return Struct(
        SamplingState,
        treatment=treatment,
        group_count=group_count(params),
        is_sampling=not beams,
        is_stochastic=params.stochastic_beams,
        renormalize=bool(params.renormalize),
        temperature=params.temperature or 1,
        draws=draws,
        draws_from_list=draws
        and has_lists
        and not (needs_whole_rows or has_offers or params.logprobs),
        seed=signed(seed),
        narrows=narrows,
        top_k=top_k if narrows and top_k < chain.bounds.vocab else 0,
        top_p=params.top_p if narrows else 1,
        log_min_p=math.log(params.min_p) if narrows and params.min_p else -math.inf,
        top_logprobs=params.logprobs or 0,
        repetition_penalty=repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
    )


def _widths(params: Params) -> list[int]:
    """Returns each group's width, by step."""
    return [width // params.beam_groups for width in params.widths] if params.uses_beams else [1]

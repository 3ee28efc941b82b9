"""All that a request makes the server compute or hold, estimated before it is admitted.

`cost_of` judges the preparation, on the event loop and from the fields alone. A `Footprint` is that
of the prepared search and its result. What is past a limit is refused here.
"""

import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace

from .. import limits
from ..core.request import Footprint, Request
from ..errors import InvalidRequest
from ..meter import Meter
from ..params import AnyPrompt, Chat, History, Params, RankParams
from ..plain import text_size
from ..processors.chain import Chain
from ..processors.registry import kind_of
from ..processors.specs import Spec, arguments_of, catalog_spec
from ..search.beam.trace import PRUNED
from ..search.rank.ranking import RankPlan
from ..tokenizer.vocabulary import Vocabulary

HEAVY = limits.LIGHT_WORK + 1
_PROMPT = 512  # the work for a prompt of any length
_SMALL_PROMPT, _SMALL_LIST = 4096, 256  # tokens, and items of a list of numbers
_VALUES_PER_TRACE_NODE = 6

# These are bytes.
_SMALL_TABLES, _SMALL_FOOTPRINT = 1 << 20, 4 << 20  # A request may have so much without waiting.
_LIGHT_SCAN, _FREE_SCAN = 128 << 20, 64 << 10  # of columns, for light work and for none
_STOP_STATE = 512  # The automaton of the stop strings has a state for each of their bytes.
_TOKEN, _LOGPROB, _TRACE_NODE, _RESULT = 96, 16, 256, 512
_RANK_RECORD, _RECORDS_PER_ROW = 128, 4  # a branch or a standing, with its places in the heaps


@dataclass(frozen=True)
class Cost:
    """That of preparing a request."""

    # About how many characters there are to read, counted no further than `HEAVY`.
    # 0 if preparing it is as quick as a hop to another thread.
    work: int
    tables: int = 0  # bytes that it will keep, if those are many. Only these outgrow its fields.
    compiles: bool = False  # It has a grammar that is not in the cache.
    columns: int = 0  # bytes of a catalog's attributes that it may put in a trie's order

    def meter(self) -> Meter:
        may_read = math.inf if self.work >= HEAVY else _LIGHT_SCAN if self.work else _FREE_SCAN
        return Meter(may_read, self.columns or _SMALL_TABLES)

    def raised_to(self, meter: Meter) -> "Cost":
        """Returns the cost for another try, once `meter` has run out."""
        work = HEAVY if meter.read > _LIGHT_SCAN else max(self.work, 1)
        columns = 2 * meter.held if meter.held > meter.may_hold else self.columns
        return replace(self, work=work, columns=columns)


FREE = Cost(0)


@dataclass(frozen=True)
class _Fields:
    """The fields of a request that can make it slow to prepare, whatever its search."""

    specs: Sequence[Spec]
    others: Sequence[object]  # texts and objects
    numbers: Sequence[Sized] = ()
    stops: Sequence[str] = ()
    hashed: int = 0  # characters and tokens that are only hashed


def cost_of(
    prompts: Sequence[AnyPrompt],
    params: Params | RankParams,
    vocabulary: Vocabulary,
    is_quick: Callable[[History], bool],
) -> Cost:
    def is_small(prompt: AnyPrompt) -> bool:
        if isinstance(prompt, History):
            return is_quick(prompt)
        return not isinstance(prompt, str | Chat) and len(prompt) <= _SMALL_PROMPT

    fields = _fields(params)
    processors = [(kind_of(spec), arguments_of(spec)) for spec in fields.specs]
    if (
        len(prompts) == 1
        and is_small(prompts[0])
        and len(params.cache_salt or "") <= _SMALL_PROMPT
        and not (fields.stops or any(fields.others))
        and all(len(numbers) <= _SMALL_LIST for numbers in fields.numbers)
        and fields.hashed <= _SMALL_PROMPT
        and len(processors) <= 1
        and all(kind.is_quick(args) for kind, args in processors)
    ):
        return FREE
    memory = _STOP_STATE * _size(fields.stops)
    memory += sum(kind.table_bytes(args) for kind, args in processors)
    if memory > _SMALL_TABLES:
        return Cost(HEAVY, memory)
    work = _PROMPT * len(prompts) + sum(map(_prompt_size, prompts))
    work += fields.hashed + sum(map(len, fields.numbers))
    work += _size([fields.specs, fields.others, fields.stops, params.cache_salt])
    compiling = (kind.needs_compiling(args, vocabulary) for kind, args in processors)
    return Cost(work, 0, work <= limits.LIGHT_WORK and any(compiling))


def _fields(params: Params | RankParams) -> _Fields:
    if isinstance(params, Params):
        lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids or ()
        texts = params.prediction, params.constrain_after
        return _Fields(params.logits_processors, texts, (*lists, params.widths), params.stops)
    hashed = sum(map(_prompt_size, params.baseline or ()))
    return _Fields([catalog_spec(params)], [params.boost, params.max_per], hashed=hashed)


def _prompt_size(prompt: AnyPrompt) -> int:
    return _size(vars(prompt)) if isinstance(prompt, Chat | History) else len(prompt)


def _size(value: object) -> int:
    return text_size(value, limits.LIGHT_WORK)


def bytes_to_reserve(requests: Sequence[Request]) -> int:
    return sum(max(0, sum(request.footprint) - _SMALL_FOOTPRINT) for request in requests)


def footprint_of_ranking(plan: RankPlan) -> Footprint:
    scope, tokens = plan.catalog.scope, plan.count * plan.catalog.longest
    if tokens > limits.RESPONSE_VALUES:
        message = f"The results could hold more than {limits.RESPONSE_VALUES} tokens. Lower n."
        raise InvalidRequest(message, "n")
    records = min(_RECORDS_PER_ROW * plan.limits.rows, len(scope.trie.nodes) + scope.catalog.size)
    search = _RANK_RECORD * records + _TOKEN * tokens + _RESULT * plan.count
    return Footprint(search, _checked_entry_bytes(scope.catalog.entries.most_bytes(plan.count)))


def most_steps(params: Params, prompts: int) -> int:
    """Returns the longest default for `max_tokens` that the limits below let pass."""
    values = _values_per_step(params) + _VALUES_PER_TRACE_NODE * _trace_nodes(params, 1)
    steps = limits.RESPONSE_VALUES // (prompts * values)
    return min(steps, limits.TRACE_NODES // _trace_nodes(params, 1)) if params.trace else steps


def check_search_size(params: Params, steps: int, prompt_length: int) -> None:
    values = steps * _values_per_step(params) + prompt_length * (params.prompt_logprobs or 0)
    if values > limits.RESPONSE_VALUES:
        raise InvalidRequest(
            f"The search could come to hold {values} tokens and log-probabilities; the limit "
            f"is {limits.RESPONSE_VALUES}. Lower max_tokens, logprobs, n or beam_width.",
            "max_tokens",
        )
    if (nodes := _trace_nodes(params, steps)) > limits.TRACE_NODES:
        raise InvalidRequest(
            f"The trace could have {nodes} nodes; the limit is {limits.TRACE_NODES}. "
            "Lower max_tokens or beam_width, or drop trace.",
            "trace",
        )


class ResponseSize:
    """Adds up the generations of one response, as their searches become known."""

    def __init__(self, params: Params, prompts: int) -> None:
        self._params, self._is_shared = params, prompts > 1
        self._values = self._entries = self._entry_bytes = 0

    def add(self, chain: Chain, prompt_length: int) -> Footprint:
        params, steps, most = self._params, chain.bounds.max_tokens, limits.RESPONSE_VALUES
        check_search_size(params, steps, prompt_length)
        if not self._is_shared:
            self._values = self._entries = self._entry_bytes = 0
        prompt_logprobs = prompt_length * (params.prompt_logprobs or 0)
        self._values += steps * params.output_count * (1 + (params.logprobs or 0))
        self._values += prompt_logprobs + _VALUES_PER_TRACE_NODE * _trace_nodes(params, steps)
        if self._is_shared and self._values > most:
            raise InvalidRequest(
                f"The response could hold more than {most} values. "
                "Send fewer prompts, or lower n, max_tokens or logprobs.",
                "prompt",
            )
        search = params.max_rows * (_RESULT + steps * (_TOKEN + _LOGPROB * (params.logprobs or 0)))
        search += _LOGPROB * prompt_logprobs + _TRACE_NODE * _trace_nodes(params, steps)
        return Footprint(search, self._add_entries(chain))

    def _add_entries(self, chain: Chain) -> int:
        # Beams differ from each other, but every sample may name the same entries again.
        outputs = self._params.output_count
        different, repeats = (outputs, 1) if self._params.uses_beams else (1, outputs)
        shared = max((constraint.most_entries for constraint in chain.constraints), default=0)
        self._entries += shared * repeats
        if self._entries > limits.RESPONSE_VALUES:
            raise InvalidRequest(
                f"{shared} entries of the catalog share their tokens, so the response could name "
                f"more than {limits.RESPONSE_VALUES}. Lower n, or send fewer prompts.",
                "n",
            )
        sizes = (
            each.entry_bytes(shared * different) for each in chain.constraints if each.entry_bytes
        )
        own = repeats * max(sizes, default=0)
        self._entry_bytes = _checked_entry_bytes(self._entry_bytes + own)
        return own


def _checked_entry_bytes(size: int) -> int:
    if size > limits.RESPONSE_ENTRY_BYTES:
        raise InvalidRequest(
            f"The ids and attributes in the response could take {size >> 20} MiB; the limit is "
            f"{limits.RESPONSE_ENTRY_BYTES >> 20}. Lower n, or give the entries smaller ones.",
            "n",
        )
    return size


def _values_per_step(params: Params) -> int:
    return params.max_rows * (1 if params.logprobs is None else 2 + params.logprobs)


def _trace_nodes(params: Params, steps: int) -> int:
    return (2 * params.max_rows + PRUNED) * steps if params.trace else 0

"""What preparing a request will cost, judged on the event loop and from its fields alone."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass

from ..catalog.store import Catalogs
from ..inputs.history import HistoryReader
from ..inputs.ranking import catalog_spec
from ..params import AnyPrompt, Chat, History, Params, RankParams
from ..plain import text_size
from ..processors.registry import kind_of
from ..processors.specs import Spec, arguments_of
from ..tokenizer.vocabulary import Vocabulary
from .lanes import MOST_LIGHT

HEAVY = MOST_LIGHT + 1
_PROMPT = 512  # the work for a prompt of any length
_SMALL_PROMPT, _SMALL_LIST = 4096, 256  # tokens, and items of a list of numbers
_SMALL_TABLES = 1 << 20  # bytes
_STOP_STATE = 512  # bytes. The automaton of the stop strings has a state for each of their bytes.


@dataclass(frozen=True)
class Cost:
    # About how many characters there are to read, counted no further than `HEAVY`.
    # 0 if preparing it is as quick as a hop to another thread.
    work: int
    # Bytes of the tables that it will keep, if those are large. Only these outgrow its fields.
    memory: int = 0
    compiles: bool = False  # It has a grammar that is not in the cache.


FREE = Cost(0)


@dataclass(frozen=True)
class _Fields:
    """The fields of a request that can make it slow to prepare, whatever its search."""

    specs: Sequence[Spec]
    others: Sequence[object]  # texts and objects
    numbers: Sequence[Sized] = ()
    stops: Sequence[str] = ()
    scans_catalog: bool = False
    hashed: int = 0  # characters and tokens that are only hashed


def cost_of(
    prompts: Sequence[AnyPrompt],
    params: Params | RankParams,
    vocabulary: Vocabulary,
    catalogs: Catalogs,
    histories: HistoryReader,
) -> Cost:
    def is_small(prompt: AnyPrompt) -> bool:
        if isinstance(prompt, History):
            return histories.is_quick(prompt, params, catalogs)
        return not isinstance(prompt, str | Chat) and len(prompt) <= _SMALL_PROMPT

    fields = _fields(params, catalogs)
    if fields.scans_catalog:
        return Cost(HEAVY)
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
    return Cost(work, 0, work <= MOST_LIGHT and any(compiling))


def _fields(params: Params | RankParams, catalogs: Catalogs) -> _Fields:
    if isinstance(params, Params):
        lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids or ()
        texts = params.prediction, params.constrain_after
        return _Fields(params.logits_processors, texts, (*lists, params.widths), params.stops)
    named = None if params.catalog is None else catalogs.get(params.catalog)
    # These fields may have a whole column to scan, and a first ranking finds the aliases.
    reads_column = params.filter is not None or bool(params.boost or params.max_per)
    scans = named is not None and (reads_column or not named.is_ready_to_rank)
    hashed = sum(map(_prompt_size, params.baseline or ()))
    return _Fields([catalog_spec(params)], [params.boost], scans_catalog=scans, hashed=hashed)


def _prompt_size(prompt: AnyPrompt) -> int:
    return _size(vars(prompt)) if isinstance(prompt, Chat | History) else len(prompt)


def _size(value: object) -> int:
    return text_size(value, MOST_LIGHT)

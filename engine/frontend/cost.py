"""What preparing a request will cost, judged on the event loop and from its fields alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..params import Chat, Params, Prompt, RankParams
from ..processors.grammar.constraints import needs_compiling
from ..processors.specs import Spec, arguments_of, name_of
from ..tokenizer.vocabulary import Vocabulary

MOST_LIGHT = 1 << 16  # of work: about 50 ms
HEAVY = MOST_LIGHT + 1
_ITEM, _PROMPT = 16, 512  # the work for an item of a list, and for a prompt of any length
_SMALL_PROMPT, _SMALL_LIST = 4096, 256  # tokens, and items of any list in a request
_SMALL_TABLES = 1 << 20  # bytes


@dataclass(frozen=True)
class Cost:
    # About how many characters there are to read, counted no further than `HEAVY`.
    # 0 if preparing it is as quick as a hop to another thread.
    work: int
    # Bytes of the tables that it will keep, if those are large. Only these outgrow its fields.
    memory: int = 0
    compiles: bool = False  # a grammar that is not in the cache


FREE = Cost(0)


def cost_of(prompts: Sequence[Prompt], params: Params, vocabulary: Vocabulary) -> Cost:
    lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids or (), params.widths
    specs = params.logits_processors
    if (
        len(prompts) == 1
        and _is_small(prompts[0], params.cache_salt)
        and not (params.stop or params.prediction or params.constrain_after)
        and max(map(len, lists)) <= _SMALL_LIST
        and len(specs) <= 1
        and all(map(_names_a_catalog, specs))
    ):
        return FREE
    texts = params.stops, params.prediction, params.cache_salt
    work = sum(map(_prompt_size, prompts)) + sum(map(len, lists)) + _size([texts, specs])
    # A stop's automaton has a state for each byte. That of `require` has a column for each, too.
    phrases = (_size(arguments_of(spec)) for spec in specs if name_of(spec) == "require")
    memory = 512 * _size(params.stops) + sum(6 * min(size, 4096) ** 2 for size in phrases)
    if memory > _SMALL_TABLES:
        return Cost(HEAVY, memory)
    is_light = work <= MOST_LIGHT
    return Cost(work, 0, is_light and any(needs_compiling(spec, vocabulary) for spec in specs))


def cost_of_ranking(prompt: Prompt, params: RankParams, is_ready: bool) -> Cost:
    """`is_ready` says that it has a named catalog, and that nothing has to be built for that."""
    fields = vars(params)
    if is_ready and _is_small(prompt, params.cache_salt) and _narrows_by_few_ids(fields):
        return FREE
    if params.catalog is not None and not is_ready:
        return Cost(HEAVY)
    return Cost(_prompt_size(prompt) + _size(fields))


def _is_small(prompt: Prompt, salt: str | None) -> bool:
    return not isinstance(prompt, str | Chat) and max(len(prompt), len(salt or "")) <= _SMALL_PROMPT


def _names_a_catalog(spec: Spec) -> bool:
    args = arguments_of(spec)
    return name_of(spec) == "catalog" and "entries" not in args and _narrows_by_few_ids(args)


def _narrows_by_few_ids(args: Mapping[str, Any]) -> bool:
    """A filter or a boost may have a whole column to scan."""
    if args.get("filter") is not None or args.get("boost"):
        return False
    return _are_few_ids(args.get("include")) and _are_few_ids(args.get("exclude"))


def _are_few_ids(items: object) -> bool:
    """A string that turns out to be no id is tokenized, so only short ones count."""
    if not isinstance(items, list | tuple) or len(items) > _SMALL_LIST:
        return items is None
    return all(type(item) is int or (type(item) is str and len(item) <= 32) for item in items)


def _prompt_size(prompt: Prompt) -> int:
    return _PROMPT + (_size(vars(prompt)) if isinstance(prompt, Chat) else len(prompt))


def _size(value: object) -> int:
    size, pending = 0, [value]
    while pending and size <= MOST_LIGHT:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += _ITEM * len(item)
            if size <= MOST_LIGHT:
                pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif not (item is None or isinstance(item, int | float)):  # a table, say
            return HEAVY
    return size

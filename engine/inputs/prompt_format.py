"""Puts a history's items into a recommender's template."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, takewhile

from ..catalog.entries.forms import Content
from ..params import Prompt
from ..recommender import Recommender
from ..tokenizer.vocabulary import Vocabulary


class PromptFormat:
    def __init__(self, recommender: Recommender, vocabulary: Vocabulary) -> None:
        self._recommender, self._vocabulary = recommender, vocabulary

    def prompt(self, items: Sequence[Content], add_special_tokens: bool = True) -> Prompt:
        """Returns text, unless the tokenizer could not find the items' tokens in it again."""
        recommender, vocabulary = self._recommender, self._vocabulary
        as_tokens = [item for item in items if isinstance(item, list)]
        has_only_added = vocabulary.added.issuperset(chain.from_iterable(as_tokens))
        if has_only_added or len(as_tokens) < len(items) or not vocabulary.shares_ids:
            texts = (
                it if isinstance(it, str) else "".join(map(vocabulary.name, it)) for it in items
            )
            return recommender.template.replace("{}", recommender.separator.join(texts))
        start, before, between, after, end = self._parts
        tokens = [*start * add_special_tokens, *before]
        for number, item in enumerate(as_tokens):
            tokens += [*(between if number else ()), *item, *recommender.after_item]
        return [*tokens, *after, *end * add_special_tokens]

    @cached_property
    def _parts(self) -> list[list[int]]:
        """The tokenizer's start, the template's tokens before, between and after items, its end."""
        before, after = self._recommender.template.split("{}")
        texts, encode = (before, self._recommender.separator, after), self._vocabulary.encode_prompt
        own = [encode(text, add_special_tokens=False) if text else [] for text in texts]
        if (tokenizer := self._vocabulary.tokenizer) is None:
            return [[], *own, []]
        sample = tokenizer("a", return_special_tokens_mask=True)
        special = list(compress(sample["input_ids"], sample["special_tokens_mask"]))
        leading = len(list(takewhile(bool, sample["special_tokens_mask"])))
        return [special[:leading], *own, special[leading:]]

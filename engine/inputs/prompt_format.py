"""Puts a history's items into a recommender's template."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, takewhile

from ..catalog.entries.forms import Content
from ..params import Prompt
from ..recommender import Recommender
from ..tokenizer.vocabulary import Vocabulary


class PromptFormat:
    """The prompt is the template's text, with the items' texts or token names in it.

    Items that are tokens skip the tokenizer where that changes nothing, which is several times
    faster. So do those whose tokens it could not find in a text, since they are no added tokens.
    """

    def __init__(self, recommender: Recommender, vocabulary: Vocabulary) -> None:
        self._recommender, self._vocabulary = recommender, vocabulary
        self.skips_tokenizer = vocabulary.tokenizer is None or self._are_alike()  # for all tokens

    def prompt(self, items: Sequence[Content], add_special_tokens: bool = True) -> Prompt:
        tokens, vocabulary = [item for item in items if isinstance(item, list)], self._vocabulary
        if len(tokens) < len(items) or not vocabulary.shares_ids:
            return self._as_text(items)
        if self.skips_tokenizer or not vocabulary.added.issuperset(chain.from_iterable(tokens)):
            return self._as_tokens(tokens, add_special_tokens)
        return self._as_text(items)

    def _as_text(self, items: Sequence[Content]) -> str:
        recommender, name = self._recommender, self._vocabulary.name
        texts = (item if isinstance(item, str) else "".join(map(name, item)) for item in items)
        return recommender.template.replace("{}", recommender.separator.join(texts))

    def _as_tokens(self, items: Sequence[list[int]], add_special_tokens: bool) -> list[int]:
        start, before, between, after, end = self._parts
        tokens = [*start * add_special_tokens, *before]
        for number, item in enumerate(items):
            tokens += [*(between if number else ()), *item, *self._recommender.after_item]
        return [*tokens, *after, *end * add_special_tokens]

    def _are_alike(self) -> bool:
        """Whether both ways give the same tokens. Some tokenizers put a space beside a marker."""
        markers = sorted(self._vocabulary.markers.ids.values())
        if not (markers and self._vocabulary.shares_ids):
            return False
        codes = [codebook[0] for codebook in self._recommender.codebooks]
        samples = ([item, item] for item in ([codes] if codes else [markers[:2], markers[-2:]]))
        encode = self._vocabulary.encode_prompt
        return all(self._as_tokens(each, True) == encode(self._as_text(each)) for each in samples)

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

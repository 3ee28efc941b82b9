"""The language codes of NLLB, M2M100 and mBART, and where each family puts them.

transformers chooses a language by changing the tokenizer. Here the tokenizer is only read, once,
so requests in different languages share nothing.
"""

import re
from dataclasses import dataclass
from typing import Any

from transformers import MBartTokenizer

from ..errors import InvalidRequest, nearest, quote

_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")  # eng_Latn or en_XX


def language_tokens(tokenizer: Any | None) -> dict[str, int]:
    """Maps each language code to its token, including codes that fine-tuning has added."""
    if tokenizer is None or not hasattr(tokenizer, "src_lang"):
        return {}
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    tokens = {name: number for name, number in added.items() if _CODE.fullmatch(name)}
    tokens |= getattr(tokenizer, "lang_code_to_id", {})
    return {code: token for code, token in tokens.items() if token != tokenizer.unk_token_id}


@dataclass(frozen=True)
class SourceTokens:
    """The special tokens around an encoder's input."""

    before: tuple[int, ...]
    after: tuple[int, ...]


class Languages:
    """A model's language codes and their tokens. It is empty for a model that has none."""

    def __init__(self, tokenizer: Any | None, vocab_size: int) -> None:
        self.tokens = {c: t for c, t in language_tokens(tokenizer).items() if t < vocab_size}
        # The first mBART starts its decoder with the target's code. The others start it with the
        # end token, and force the code after that.
        self.starts_decoder = isinstance(tokenizer, MBartTokenizer)
        self.default_source: str | None = None
        self.names_source = False  # whether that default is the checkpoint's own choice
        self._source_tokens = SourceTokens((), ())
        if tokenizer is not None and self.tokens:
            self.default_source = tokenizer.src_lang
            self.names_source = tokenizer.init_kwargs.get("src_lang") is not None
            self._source_tokens = SourceTokens(
                tuple(tokenizer.prefix_tokens), tuple(tokenizer.suffix_tokens)
            )
            self._default_token = self.tokens.get(tokenizer.src_lang, tokenizer.unk_token_id)

    def token(self, code: str, param: str) -> int:
        if not self.tokens:
            raise InvalidRequest(
                f"{param} is for models with language codes, such as NLLB, M2M100 and mBART. "
                "This one has none: leave it out.",
                param,
            )
        if code not in self.tokens:
            message = f"{param} {quote(code)} is no language of this model. {self._nearest(code)}"
            raise InvalidRequest(message, param)
        return self.tokens[code]

    def source_tokens(self, code: str) -> SourceTokens:
        """Returns the special tokens that the tokenizer puts around a text in language `code`."""
        token = self.token(code, "source_language")

        def with_code(tokens: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(token if own == self._default_token else own for own in tokens)

        return SourceTokens(
            with_code(self._source_tokens.before), with_code(self._source_tokens.after)
        )

    def _nearest(self, code: str) -> str:
        """Suggests similar codes by their prefix, so that "de" and "de-DE" lead to deu_Latn."""
        stem = re.split("[-_ ]", code[:20].lower())[0]
        for start in stem, stem[:3], stem[:2]:
            if len(start) > 1 and (akin := sorted(c for c in self.tokens if c.startswith(start))):
                return f"Did you mean {' or '.join(akin[:6])}?"
        return nearest(code, self.tokens)

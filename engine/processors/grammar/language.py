"""Lists all the texts that a grammar allows, if they are few."""

from collections import deque

from llguidance import LLMatcher

from .tokens import GrammarTokens

_MOST_BYTES = 1 << 20  # limit on the total length of the partial texts that the search visits


def few_texts(start: LLMatcher, tokens: GrammarTokens, most: int) -> list[bytes] | None:
    """Returns every text that the grammar allows, or None if there are more than `most`.

    The search is breadth first, byte by byte. Each open path leads to at least one text of its own,
    so free text exceeds the limit at its first byte.
    """
    texts: list[bytes] = []
    paths, size = deque([(start, b"", b"")]), 0  # a matcher, its text, and a byte to add
    while paths:
        matcher, text, byte = paths.popleft()
        matcher = matcher.deep_copy()
        matcher.consume_tokens([tokens.byte_tokens[value] for value in byte])
        forced = matcher.compute_ff_bytes()
        matcher.consume_tokens([tokens.byte_tokens[value] for value in forced])
        text += byte + forced
        if matcher.is_accepting():
            texts.append(text)
        paths += ((matcher, text, bytes([value])) for value in tokens.next_bytes(matcher))
        size += len(text)
        if len(texts) + len(paths) > most or size > _MOST_BYTES or matcher.is_error():
            return None
    return texts

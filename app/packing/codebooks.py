"""Which token each code number of each level stands for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from ...engine.arrays import NONE, Ints
from ...engine.catalog.catalog import Catalog
from ...engine.catalog.files.arrays import LONG_ID
from ...engine.errors import LoadError, quote
from ...engine.model.loaded import ModelInfo
from ...engine.tokenizer.vocabulary import Vocabulary
from .id_files import CodeTable, series

_LAST_NUMBER = re.compile(r"(.*?)(0|[1-9][0-9]{0,6})(\D*)")
_FLAGS = "--first-code-token and --codebook-size"


@dataclass(frozen=True)
class CodeFlags:
    level_tokens: list[str]
    first_code_token: int | None
    codebook_size: int | None

    def __post_init__(self) -> None:
        if self.level_tokens and self._has_range:
            raise LoadError(f"Give either --level-tokens, or {_FLAGS}.")
        for pattern in self.level_tokens:
            if pattern.count("{}") != 1:
                raise LoadError(f"--level-tokens needs one {{}} for the code in {quote(pattern)}.")

    def __bool__(self) -> bool:
        return bool(self.level_tokens) or self._has_range

    @property
    def _has_range(self) -> bool:
        return (self.first_code_token, self.codebook_size) != (None, None)


@dataclass(frozen=True)
class Reading:
    tokens: Ints  # [items, levels]
    codebooks: list[list[int]]  # empty if the numbers were token ids
    meaning: str


class CodeReader:
    def __init__(
        self, vocabulary: Vocabulary, info: ModelInfo, heads: list[range], flags: CodeFlags
    ) -> None:
        """`heads` has the tokens of each level's head, if the model has several."""
        self._vocabulary, self._heads, self._flags = vocabulary, heads, flags
        self._special = {*info.end_tokens, *info.pad_tokens, *info.start_tokens, info.decoder_start}
        # By pattern, such as <a_{}>: the token of each code.
        self._families = defaultdict[str, dict[int, int]](dict)
        for token in vocabulary.added:
            if match := _LAST_NUMBER.fullmatch(vocabulary.name(token)):
                self._families[f"{match[1]}{{}}{match[3]}"][int(match[2])] = token

    def read(self, table: CodeTable) -> Reading:
        """Tries the numbers as codes and as token ids, and an array both ways round."""
        layouts = [table.codes]
        if table.may_be_transposed:
            layouts = sorted([table.codes, table.codes.T], key=lambda codes: codes.shape[1])
            layouts = layouts[: 1 + (layouts[1].shape[1] <= LONG_ID)]
        readings, failures = [], []
        for numbers in layouts:
            readings += [] if self._flags else self._as_token_ids(numbers)
            try:
                readings.append(self._as_codes(numbers, table.place))
            except LoadError as error:
                failures.append(error)
        if not readings:
            raise failures[0]
        if len({(reading.tokens.shape, reading.tokens.tobytes()) for reading in readings}) > 1:
            meanings = "; or ".join(f"{len(r.tokens)} items, where {r.meaning}" for r in readings)
            raise LoadError(
                f"it has several readings: {meanings}. Give --level-tokens, or {_FLAGS}. If that "
                "does not settle it, save a table with a column of codes, or of token_ids."
            )
        return readings[-1]

    def codebooks_of(self, catalog: Catalog) -> list[list[int]]:
        """Returns the codebooks that the model's heads or the tokens' names show, or else none."""
        if self._heads:
            return list(map(list, self._heads))
        records, tokens = catalog.first_trie.levels
        if records["has_end"][:-1].any() or catalog.has_words:
            return []
        codebooks = []
        for level in records[:-1]:
            used = set(tokens[level["first_token"] : level["stop_token"]].tolist())
            whole = (set(each.values()) for each in self._families.values())
            codebooks.append(next(filter(used.issubset, whole), used if len(used) == 1 else set()))
        # A family that several levels share may be one codebook, or be divided among them.
        return list(map(sorted, codebooks)) if all(codebooks) and _are_apart(codebooks) else []

    def _as_token_ids(self, numbers: Ints) -> list[Reading]:
        """Levels share their code numbers, but each has tokens of its own.

        Codes with their level's offset added look much the same. They are told by tokens that are
        special, are no codes, or lie in another level's share of the vocabulary.
        """
        levels, usable = [set(level.tolist()) for level in numbers.T], self._usable()
        each, left_over = divmod(len(usable), len(levels))
        shares: Sequence[Collection[int]] = [usable] * len(levels)
        if self._heads:
            shares = self._heads
        elif any(len(patterns) == len(levels) for patterns in series(self._families)):
            shares = [self._vocabulary.added] * len(levels)
        elif self._vocabulary.tokenizer is None and not left_over:
            shares = [usable[at * each : (at + 1) * each] for at in range(len(levels))]
        fits = len(shares) == len(levels) and all(map(set.issubset, levels, shares))
        if fits and _are_apart(levels):
            return [Reading(numbers, [], "the numbers are token ids")]
        return []

    def _as_codes(self, codes: Ints, place: Callable[[int], str]) -> Reading:
        codebooks, meaning = self._codebooks(codes.shape[1], int(codes.max()))
        tokens = np.empty_like(codes)
        for level, (codebook, numbers) in enumerate(zip(codebooks, codes.T, strict=True)):
            distinct, inverse = np.unique(numbers, return_inverse=True)
            tokens[:, level] = np.array([codebook.get(n, NONE) for n in distinct.tolist()])[inverse]
        if len(misfits := np.argwhere(tokens == NONE)):
            row, level = misfits[0].tolist()
            raise LoadError(
                f"{place(row)} has the code {codes[row, level]} at level {level} (from 0), and the "
                f"model's codes there run from {min(codebooks[level])} to {max(codebooks[level])}, "
                f"where {meaning}. Are these the ids that it was trained on?"
            )
        return Reading(tokens, [sorted(codebook.values()) for codebook in codebooks], meaning)

    def _codebooks(self, levels: int, greatest: int) -> tuple[list[dict[int, int]], str]:
        """Returns each level's token for each code, and that rule in words."""
        flags = self._flags
        if self._heads and not flags:
            if levels != len(self._heads):
                raise LoadError(f"it has {levels} levels, and the model {len(self._heads)} heads.")
            meaning = f"the levels' tokens begin at {[head.start for head in self._heads]}"
            return [dict(enumerate(head)) for head in self._heads], meaning
        if flags.level_tokens or (not flags and self._vocabulary.tokenizer is not None):
            patterns = flags.level_tokens or self._find_patterns(levels)
            if len(patterns) != levels:
                raise LoadError(
                    f"it has {levels} levels, and --level-tokens names {len(patterns)}."
                )
            return list(map(self._named, patterns)), f"the tokens are {' '.join(patterns)}"
        first, size = self._find_range(levels, greatest)
        if (needed := first + levels * size) > self._vocabulary.size:
            raise LoadError(
                f"its {levels} levels of {size} codes from token {first} on need {needed} tokens, "
                f"and the model has {self._vocabulary.size}. Check {_FLAGS}."
            )
        starts = [first + level * size for level in range(levels)]
        meaning = f"token = {first} + level * {size} + code"
        return [dict(enumerate(range(start, start + size))) for start in starts], meaning

    def _find_patterns(self, levels: int) -> list[str]:
        if len(found := [each for each in series(self._families) if len(each) == levels]) != 1:
            known = quote(sorted(self._families), 200) if self._families else "none"
            raise LoadError(
                f"it has {levels} levels of codes, and the tokenizer does not show which tokens "
                f'they are; its numbered ones are {known}. Give --level-tokens such as "<a_{{}}>" '
                f"for each level, or {_FLAGS}. If the numbers are token ids, call them token_ids."
            )
        return found[0]

    def _named(self, pattern: str) -> dict[int, int]:
        name = re.compile("(0|[1-9][0-9]*)".join(map(re.escape, pattern.split("{}"))))
        tokens = self._vocabulary.token_ids.items()
        found = {int(match[1]): token for text, token in tokens if (match := name.fullmatch(text))}
        if not found:
            raise LoadError(f"the model has no token such as {pattern}. Check --level-tokens.")
        return found

    def _find_range(self, levels: int, greatest: int) -> tuple[int, int]:
        """Returns the first code's token and the size of a codebook.

        What is not given follows only if the codes take every token but the special ones.
        """
        first, size = self._flags.first_code_token, self._flags.codebook_size
        if first is not None and size is not None:
            return first, size
        total, usable = self._vocabulary.size, self._usable()
        start = usable.start if first is None else first
        each, left_over = divmod(usable.stop - start, levels)
        # A size far above the greatest code would be chance: the rest may be tokens for users.
        is_likely = each <= greatest + 1 or each == 1 << greatest.bit_length() or first is not None
        if left_over or each < 1 or not (each == size if size else is_likely):
            raise LoadError(
                f"it has {levels} levels with codes up to {greatest}, which leaves open which of "
                f"the model's {total} tokens they are. Give {_FLAGS}. If the numbers are token "
                "ids, call them token_ids."
            )
        return start, each

    def _usable(self) -> range:
        """Returns the vocabulary without the special tokens at its two ends."""
        start = next(token for token in count() if token not in self._special)
        stops = count(self._vocabulary.size, -1)
        return range(start, next(stop for stop in stops if stop - 1 not in self._special))


def _are_apart(levels: list[set[int]]) -> bool:
    return sum(map(len, levels)) == len(set().union(*levels))

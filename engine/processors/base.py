"""The kinds of processor. Each works on all its rows at once.

A state is an array with one row for each beam, and a value: the chain gathers it by parent at
every fork, and `advance` returns a new one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from ..arrays import Array, Bools, Ints
from ..catalog.query.walk import TrieView
from ..catalog.store import Catalogs
from ..errors import InvalidRequest
from ..params import Params
from ..results import Attributes, Entry
from ..tokenizer.output_start import OutputStart
from ..tokenizer.vocabulary import Vocabulary
from .mask import Mask
from .specs import Arguments


@dataclass(frozen=True)
class Setting:
    """What a processor may know of its request."""

    number: int
    vocabulary: Vocabulary
    history: Ints  # what comes before the output: the prompt, or the decoder's start token
    end_tokens: Ints
    output_start: OutputStart
    catalogs: Catalogs
    shown: frozenset[int] = frozenset()  # special tokens that the text keeps, whatever it asks for

    def require_end_token(self) -> None:
        if not len(self.end_tokens):
            message = "it needs an end token: drop ignore_eos, or give stop_token_ids."
            raise InvalidRequest(message)


@dataclass(frozen=True)
class Plan:
    """What is known only once all of a request's processors are built."""

    tokens: int  # how many a constraint has to work with
    closed: bool  # whether a catalog or grammar decides the tokenization


@dataclass(frozen=True)
class Naming:
    """What a catalog calls some outputs."""

    entries: list[list[Entry]]  # for each output, all that have its tokens
    attributes: Sequence[Attributes | None] | None  # of each output's first entry
    version: int | None  # of a named catalog


class Processor:
    """Edits scores."""

    name = ""
    warning: str | None = None  # for the response
    is_plugin = False
    only_lowers_scores = True  # No value at or below 0 is lifted above 0.
    treats_rows_independently = True
    reserves = 0  # tokens at the output's end, which the processors before it must leave to it

    # The intake asks a processor's class these questions before it builds anything. `args` may
    # not have been checked yet, and `each` holds those of all its kind in one request.

    @classmethod
    def is_quick(cls, args: Arguments) -> bool:
        """Returns whether building it takes less time than a hop to another thread."""
        return False

    @classmethod
    def table_bytes(cls, args: Arguments) -> int:
        """Returns the memory that it will keep."""
        return 0

    @classmethod
    def needs_compiling(cls, args: Arguments, vocabulary: Vocabulary) -> bool:
        """Returns whether building it will have to wait for a grammar compiler."""
        return False

    @classmethod
    def check_together(cls, each: Sequence[Arguments]) -> None:
        """Refuses processors that are within their own limits, but not within a request's."""

    @classmethod
    def need_no_prompt(cls, each: Sequence[Arguments]) -> Sequence[int]:
        """Returns the indices of those that may skip the prompt, since another one covers it."""
        return ()

    def check(self, params: Params) -> None:
        """Refuses a search that it cannot serve."""

    def after(self, history: Ints) -> Self:
        """Returns the processor for another of the request's prompts. Most can be shared."""
        return self

    def initial(self, plan: Plan) -> Array:
        return np.zeros(1, np.int64)

    def advance(self, states: Array, tokens: Ints) -> Array:
        return states

    def apply(self, states: Array, scores: Tensor) -> Tensor:
        """[rows, vocab] -> [rows, vocab]; may edit `scores` in place."""
        raise NotImplementedError


class Remembering(Processor):
    """Its state is the beam's generated tokens, which the chain reads from the store of nodes."""

    def initial(self, plan: Plan) -> Array:
        return np.empty((1, 0), np.int64)


class Restriction(Processor):
    """Only rules tokens out, so the beam-search kernel can apply it as a mask."""

    def restrict(self, states: Array, mask: Mask) -> None:
        raise NotImplementedError


class Constraint(Restriction):
    """Says which whole outputs are legal. It is only ever advanced by tokens that it allowed."""

    # It decides where the output starts. It is built before the prompt's last tokens are settled,
    # and so must not read them.
    opens_output = False
    waits_for_marker = True  # Under `constrain_after`, it holds only for what follows the marker.
    closed = False  # An output is complete only when this constraint ends it.
    merges_texts = False
    is_narrowed = False  # It may rule out texts that the request allows, so nothing can be proven.
    ends_without_token = False
    closers: Ints | None = None  # the tokens that close a phrase, if its end token stands for them
    longest: int | None = None  # the most tokens that an output can have
    most_entries = 0  # the most that `entries_of` gives for one output
    entry_bytes: Callable[[int], int] | None = None  # the most that so many different ones take
    shows: frozenset[int] = frozenset()  # special tokens that it asks for, so the text keeps them
    # True if it is spelled for `Setting.output_start`, and False if for the prompt as given.
    fits_start = False
    beginnings: Sequence[str] = ()  # the texts of all its outputs, if it allows token healing
    trie: TrieView | None = None  # its outputs, if it has them in a form that the step can walk
    begins_late = False  # Each beam enters it at a step of its own, so the step cannot walk `trie`.

    def entries_of(self, outputs: list[list[int]]) -> Naming | None:
        """Returns its names for these complete outputs, if it has any. They start where it does."""
        return None

    def outputs(self, most: int) -> list[list[int]] | None:
        """Returns the usual tokens of each text, if it `merges_texts` and allows at most `most`."""
        return None

    def trie_nodes(self, states: Array) -> Ints:
        """Returns where each beam stands in `trie`, or NONE if it has yet to enter."""
        return states

    def is_free(self, states: Array) -> Bools | None:
        """Returns which beams are still in the free text, if outputs begin with one."""
        return None

    def ends(self, states: Array, tokens: Ints) -> tuple[Bools, Bools]:
        """Under `ends_without_token`, returns which candidates are whole and which can go on."""
        raise NotImplementedError

    def accepts(self, text: bytes) -> bool:
        """Returns whether an output that ends early, as at a stop string, is legal."""
        return False

    def runs(self, states: Array, limit: int) -> Ints:
        """Returns the next tokens, [beams, n <= limit], for as long as no beam has a choice.

        A beam that ends sooner is padded with -1. The last token of an output is left out,
        since nothing follows it.
        """
        return np.empty((len(states), 0), np.int64)


class Goal(Constraint):
    """Something that every output must come to hold. The beam keeps room for progress toward it."""

    def needed(self, states: Array) -> Ints:
        """Returns how many more tokens surely suffice to meet it."""
        raise NotImplementedError

    def offers(self, states: Array) -> tuple[Ints, Ints]:
        """Returns (row, token) for the tokens that must be candidates however unlikely they are."""
        raise NotImplementedError

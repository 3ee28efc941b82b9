"""What the intake asks of each kind of search. `generation.py` and `ranking.py` answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from ..arrays import Ints
from ..cache.slots import Slots
from ..catalog.store import Catalogs
from ..core.request import Footprint
from ..core.step import Core
from ..drafts.draft_model import DraftModel
from ..drafts.speculation import Speculation
from ..model.loaded import Model
from ..options import Options
from ..params import Prompt, PromptParams
from ..processors.base import Setting
from ..processors.registry import Registry
from ..search.base import Search
from ..search.prompt_scores import PromptScores
from .opening import Opening
from .prompts import DecoderStart

# It is called between the slow parts of a preparation, and raises if the request is unwanted.
Checkpoint = Callable[[], None]


@dataclass(frozen=True)
class Resources:
    """The parts of an engine that its requests are built for."""

    model: Model
    slots: Slots
    draft_model: DraftModel | None
    registry: Registry
    catalogs: Catalogs
    options: Options
    batch_tokens: int  # the most in a pass

    @classmethod
    def of(cls, core: Core, registry: Registry, catalogs: Catalogs, options: Options) -> Self:
        tokens = core.limits.batch_tokens
        return cls(core.model, core.slots, core.draft_model, registry, catalogs, options, tokens)


@dataclass(frozen=True)
class ReadPrompt:
    """One of a call's prompts, with its last tokens settled."""

    number: int
    given: Prompt
    length_as_sent: int  # in tokens
    tokens: Ints
    source: Ints  # the encoder's input; empty without an encoder
    start: DecoderStart
    setting: Setting
    opening: Opening


@dataclass(frozen=True)
class BuiltSearch:
    search: Search
    trunk: Ints  # the decoder's tokens before the search begins
    trunk_growth: int  # the most tokens that may join those later
    warnings: Sequence[str | None]
    footprint: Footprint
    speculation: Speculation | None = None
    prompt_scores: PromptScores | None = None


class SearchBuilder(Protocol):
    """Builds a search for each prompt of one call. The intake calls the methods in this order."""

    first_rows: int  # the slots that the search's first step takes
    end_tokens: Ints  # sorted

    @property
    def params(self) -> PromptParams: ...

    def output_tokens(self, opening: Opening | None) -> int:
        """Returns how much of the context to leave free if a prompt is cut to fit. It is asked
        before the opening constraints are built, and again after.
        """

    def check(self, prompt: Prompt, tokens: Ints) -> None:
        """Makes the checks that are cheap. They are made for all prompts before any is built."""

    def opening(self, prompt: Prompt, setting: Setting) -> Opening: ...

    def build(self, prompt: ReadPrompt) -> BuiltSearch: ...

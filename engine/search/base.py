"""The Python side of a request's search: its records, and the hooks that a step may call."""

from dataclasses import dataclass

from torch import Tensor

from ..arrays import Array
from ..cache.nodes import History
from ..jit.records import Struct
from ..processors.mask import Mask
from ..state import Forest, State
from .offers import Offers
from .selection import Findings
from .table import RowTable


@dataclass(frozen=True)
class BeamSnapshot:
    """The search after some step, for a reader on another thread."""

    live: Array  # of `Beam`
    finished: Array  # of `Hypothesis`


class Search:
    """Compiled code advances a search. A step calls a hook below only if the flag that the hook
    names is set in the request's `Hooks`. There, `at` is the request's number in the table.
    """

    def __init__(self, own: Struct, beams: Array, **parts: object) -> None:
        """`own` is the search's own record, `beams` has room for its tips, and `parts` are
        further fields of `RequestState`.
        """
        self._own, self._beams = own, beams
        self.state = State(search=own.array, beams=beams, beam_count=1, **parts)
        self.history: History  # is set when the request first runs

    @property
    def length(self) -> int:
        """The number of steps taken."""
        return int(self.state.record["length"])

    @property
    def first_nodes(self) -> int:
        """The most nodes that `begin` allocates."""
        return 0

    def begin(self, forest: Forest, request_index: int, history: History) -> None:
        """Makes the tree's root the only tip."""
        self.history = history
        self._beams[0]["node"] = root = history.root
        self.state.set(first_node=root, last_node=root, cursor=root)

    def restrict(self, mask: Mask) -> None:
        """`has_masks`: clears the illegal tokens in `mask`, which has a row for each beam."""
        raise NotImplementedError

    def apply(self, scores: Tensor, beams: slice) -> Tensor:
        """`has_plugins`: runs the processors on the scores of these beams."""
        raise NotImplementedError

    def offers(self, table: RowTable, at: int) -> Offers:
        """`has_offers`: returns the tokens that must be candidates, however unlikely they are."""
        raise NotImplementedError

    def review(self, candidates: Array) -> None:
        """`follows_steps`: amends the compiled step's verdict on the candidates."""
        raise NotImplementedError

    def follow(self, forest: Forest, findings: Findings, at: int, candidates: Array) -> None:
        """`follows_steps`: catches up with the step that has just been committed."""
        raise NotImplementedError

    def cut_short(self, forest: Forest, request_index: int) -> None:
        """Ends the search where it stands. Needed only if a step can outgrow the whole cache."""
        raise NotImplementedError

    def snapshot(self) -> BeamSnapshot:
        """Copies the search's present state. Needed only if the search can be streamed."""
        raise NotImplementedError

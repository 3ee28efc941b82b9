"""What a step asks of a request's search, beyond the record that compiled code works on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from ..arrays import Array
from ..cache.nodes import History
from ..processors.mask import Mask
from ..state import Forest, State
from .selection import Findings, Probes
from .table import RowTable


@dataclass(frozen=True)
class BeamSnapshot:
    """The search after some step, for a reader on another thread."""

    live: Array  # of `Beam`
    finished: Array  # of `Hypothesis`


class Search(ABC):
    """A step calls the methods that take a table only if the record's flags ask for that.
    There, `at` is the request's number in the table.
    """

    _beams: Array  # of `Beam`: the nodes that the next pass gives logit rows

    def __init__(self) -> None:
        self.state = State()
        self.history: History  # from when the request first runs

    @property
    def length(self) -> int:
        """Steps taken."""
        return int(self.state.record["length"])

    @property
    def most_new_nodes(self) -> int:
        """That `begin` or `follow` may add."""
        return 0

    def begin(self, forest: Forest, request_index: int, history: History) -> None:
        self.history = history
        self._beams[0]["node"] = root = history.root
        self.state.set(first_node=root, last_node=root, cursor=root)

    def restrict(self, mask: Mask) -> None:
        """If it `has_masks`: clears the tokens that it rules out, on a row for each beam."""
        raise NotImplementedError

    def apply(self, scores: Tensor, beams: slice) -> Tensor:
        """If it `has_plugins`: the scores of these beams, as its plugins leave them."""
        raise NotImplementedError

    @abstractmethod
    def probes(self, table: RowTable, at: int) -> Probes:
        """If it `has_probes`: the tokens whose values it wants, whatever their rank."""

    def review(self, candidates: Array) -> None:
        """If it `follows_steps`: may amend what the compiled step has judged of its candidates."""
        return

    @abstractmethod
    def follow(self, forest: Forest, findings: Findings, at: int, candidates: Array) -> None:
        """If it `follows_steps`: catches up with the step that has just been committed."""

    def cut_short(self, forest: Forest, request_index: int) -> None:
        """Ends where it stands, if its next step can come to outgrow the whole cache."""
        raise NotImplementedError

    def snapshot(self) -> BeamSnapshot:
        """If it streams."""
        raise NotImplementedError

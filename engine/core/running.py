"""The requests that are running, each in a seat of the arrays that a step works on."""

import numpy as np

from ..arrays import Array, Bools, Ints
from ..cache.nodes import Nodes
from ..cache.slots import Slots
from ..cache.tree import release_branches
from ..state import REQUEST, Forest
from .request import Request


class Running:
    def __init__(self, slots: Slots, capacity: int) -> None:
        self.slots, self.nodes = slots, Nodes()
        self.states: Array = np.zeros(capacity, REQUEST)  # by seat
        self.requests: Array = np.empty(capacity, object)  # by seat
        # Those that run, oldest first, and their seats.
        self.in_order: list[Request] = []
        self._taken = np.empty(capacity, np.int32)
        self.seats: Ints = self._taken[:0]
        # Of those, the ones that a step has to call: for their prompt, or for Python they bring.
        self.in_context: dict[int, Request] = {}  # by seat
        self._with_python = 0
        # Those in a pass that is launched and not committed. They can neither leave nor be
        # scheduled again.
        self.in_flight: Bools = np.zeros(capacity, np.bool_)  # by seat
        self._free_seats = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self.seats)

    @property
    def is_full(self) -> bool:
        return not self._free_seats

    def forest(self, new_nodes: int = 0) -> Forest:
        """With room for so many more nodes. It is valid until the next call."""
        if new_nodes:
            self.nodes.reserve(new_nodes)
        return Forest(self.states, self.nodes.array, self.nodes.free, self.slots.stack)

    def bringing(self, seats: Ints, flag: str) -> list[tuple[int, Request]]:
        """The requests whose record has one of `PYTHON_FLAGS`, each after its index in `seats`."""
        if not self._with_python:
            return []
        places = self.states[flag][seats].nonzero()[0]
        return list(zip(places.tolist(), self.requests[seats[places]], strict=True))

    def over(self) -> list[Request]:
        stays = (self.states["beam_count"][self.seats] | self.in_flight[self.seats]).tolist()
        return [request for request, each in zip(self.in_order, stays, strict=True) if not each]

    def enter(self, request: Request) -> None:
        seat = request.seat = self._free_seats.pop()
        self.requests[seat] = request
        self.in_order.append(request)
        self._taken[len(self.seats)] = seat
        self.seats = self._taken[: len(self.in_order)]
        self._with_python += request.brings_python
        if request.trunk.backlog:
            self.in_context[seat] = request
        request.state.move_to(self.states, seat)
        if not request.has_begun:
            history = self.nodes.plant(request.trunk.root_token)
            request.begin(self.forest(request.search.most_new_nodes), history)

    def leave(self, request: Request) -> None:
        """Frees its seat and its slots. Its beams and processors stay, so it can run again."""
        seat = request.seat
        assert seat is not None
        self.release(request)
        request.state.move_home()
        at = self.in_order.index(request)
        del self.in_order[at]
        self.seats[at:-1] = self.seats[at + 1 :]
        self.seats = self.seats[:-1]
        self.requests[seat] = request.seat = None
        self._with_python -= request.brings_python
        self.in_context.pop(seat, None)
        self._free_seats.append(seat)

    def release(self, request: Request) -> None:
        assert request.seat is not None
        release_branches(self.forest(), request.seat)
        request.release()

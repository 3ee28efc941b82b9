"""The requests that are running, each in a seat of the arrays that a step works on."""

import numpy as np

from .arrays import Array, Ints
from .cache.nodes import Nodes
from .cache.slots import Slots
from .cache.tree import release_branches
from .request import Request
from .state import REQUEST, Forest


class Running:
    def __init__(self, slots: Slots, capacity: int) -> None:
        self.slots, self.nodes = slots, Nodes()
        self.states: Array = np.zeros(capacity, REQUEST)  # by seat
        self.requests: Array = np.empty(capacity, object)  # by seat
        self.seats: Ints = np.empty(0, np.int32)  # those that are taken, oldest request first
        self._free_seats = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self.seats)

    def forest(self, new_nodes: int = 0) -> Forest:
        """With room for so many more nodes. It is valid until the next call."""
        if new_nodes:
            self.nodes.reserve(new_nodes)
        return Forest(self.states, self.nodes.array, self.nodes.free, self.slots.stack)

    def enter(self, request: Request) -> None:
        seat = request.seat = self._free_seats.pop()
        self.seats, self.requests[seat] = np.append(self.seats, np.int32(seat)), request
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
        self.seats, self.requests[seat], request.seat = self.seats[self.seats != seat], None, None
        self._free_seats.append(seat)

    def release(self, request: Request) -> None:
        assert request.seat is not None
        release_branches(self.forest(), request.seat)
        request.release()

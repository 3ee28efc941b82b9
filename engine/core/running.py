"""The requests that are running, each at an index of the arrays that a step works on."""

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
        self.states: Array = np.zeros(capacity, REQUEST)  # by request index
        self.requests: Array = np.empty(capacity, object)  # by request index
        self._forest = Forest(self.states, self.nodes.array, self.nodes.free, slots.stack)
        # The running requests, oldest first, and their indices.
        self.in_order: list[Request] = []
        self._taken = np.empty(capacity, np.int32)
        self.request_indices: Ints = self._taken[:0]
        # A step has to call these in Python: for their prompt, or for their hooks.
        self.in_context: dict[int, Request] = {}  # by request index
        self._with_python = 0
        # A request is in flight from its pass's launch to its commit. It can then neither leave
        # nor be scheduled again.
        self.in_flight: Bools = np.zeros(capacity, np.bool_)  # by request index
        self._free_indices = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self.request_indices)

    @property
    def is_full(self) -> bool:
        return not self._free_indices

    def forest(self, new_nodes: int = 0) -> Forest:
        """Returns the forest with room for so many more nodes. It is valid until the next call."""
        if new_nodes:
            self.nodes.reserve(new_nodes)
        if self._forest.nodes is not self.nodes.array:
            self._forest = self._forest._replace(nodes=self.nodes.array, free_nodes=self.nodes.free)
        return self._forest

    def with_flag(self, request_indices: Ints, flag: str) -> list[tuple[int, Request]]:
        """Returns (place in `request_indices`, request) for each request that has this flag set."""
        if not self._with_python:
            return []
        places = self.states["hooks"][flag][request_indices].nonzero()[0]
        return list(zip(places.tolist(), self.requests[request_indices[places]], strict=True))

    def over(self) -> list[Request]:
        stays = (
            self.states["beam_count"][self.request_indices] | self.in_flight[self.request_indices]
        ).tolist()
        return [request for request, each in zip(self.in_order, stays, strict=True) if not each]

    def enter(self, request: Request) -> None:
        request_index = request.request_index = self._free_indices.pop()
        self.requests[request_index] = request
        self.in_order.append(request)
        self._taken[len(self.request_indices)] = request_index
        self.request_indices = self._taken[: len(self.in_order)]
        self._with_python += request.has_python_hooks
        if request.trunk.backlog:
            self.in_context[request_index] = request
        request.state.move_to(self.states, request_index)
        if not request.has_begun:
            history = self.nodes.plant(request.trunk.root_token)
            request.begin(self.forest(request.search.first_nodes), history)

    def leave(self, request: Request) -> None:
        """Frees its index and its slots. Its beams and processors stay, so it can run again."""
        request_index = request.request_index
        assert request_index is not None
        self.release(request)
        request.state.move_home()
        at = self.in_order.index(request)
        del self.in_order[at]
        self.request_indices[at:-1] = self.request_indices[at + 1 :]
        self.request_indices = self.request_indices[:-1]
        self.requests[request_index] = request.request_index = None
        self._with_python -= request.has_python_hooks
        self.in_context.pop(request_index, None)
        self._free_indices.append(request_index)

    def release(self, request: Request) -> None:
        assert request.request_index is not None
        release_branches(self.forest(), request.request_index)
        request.release()

"""The one store of nodes, from which any beam's history can be read backwards."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from ..arrays import NONE, Array, Floats, Ints
from ..jit.decorators import compiled
from ..state import NODE
from .stack import full_stack, push

_FIRST_SIZE = 1 << 14


@dataclass(frozen=True)
class Paths:
    """[outputs, steps]. Past an output's end, the token is -1."""

    tokens: Ints
    beams: Ints  # which of that step's beams the token continued
    logprobs: Floats
    lengths: Ints  # [outputs], counted from the first step
    sums: Floats  # [outputs]


class Nodes:
    """Only the engine's thread changes it."""

    def __init__(self) -> None:
        self.array: Array = np.empty(_FIRST_SIZE, NODE)
        self.free = full_stack(_FIRST_SIZE)
        self.abandoned: deque[int] = deque()  # the roots of requests that nobody can read any more

    def reserve(self, count: int) -> None:
        """Makes sure that `count` nodes are free. This may replace both arrays."""
        if self.abandoned:
            self._reclaim()
        size, free = len(self.array), int(self.free[0])
        if free < count:
            larger = max(2 * size, size + count)
            array, stack = np.empty(larger, NODE), full_stack(larger)
            array[:size], stack[0] = self.array, larger - size + free
            stack[larger - size + 1 :][:free] = self.free[1:][:free]
            self.array, self.free = array, stack

    def plant(self, token: int) -> "History":
        """Starts a tree, whose root is held by one beam."""
        self.reserve(1)
        return History(self, _plant(self.array, self.free, token))

    def _reclaim(self) -> None:
        roots = [self.abandoned.popleft() for _ in range(len(self.abandoned))]
        _free_trees(self.array, self.free, np.array(roots, np.int64))
        if self.free[0] == len(self.array) > 16 * _FIRST_SIZE:  # left by a very large request
            self.array, self.free = np.empty(_FIRST_SIZE, NODE), full_stack(_FIRST_SIZE)


class History:
    """One request's nodes. They stay for as long as this object does, so another thread can read
    a stream's text or a result while the engine goes on.
    """

    def __init__(self, nodes: Nodes, root: int) -> None:
        self._nodes, self.root = nodes, root

    def paths(self, last: Ints, start: int = 0) -> Paths:
        """Returns the paths that lead to the nodes `last`, from step `start` on."""
        return read_paths(self._nodes.array, last, start)

    def __del__(self) -> None:
        self._nodes.abandoned.append(self.root)


def read_paths(nodes: Array, last: Ints, start: int = 0) -> Paths:
    return Paths(*_paths(nodes, np.array(last, np.int32), start))


@compiled
def _plant(nodes: Array, free: Ints, token: int) -> int:
    root = int(free[free[0]])
    free[0] -= 1
    node = nodes[root]
    node.token, node.users = token, 1
    node.depth = node.trie_node = node.sum = node.perturbed = node.drawn = 0
    node.parent = node.slot = node.next = node.first_child = NONE
    return root


@compiled
def _free_trees(nodes: Array, free: Ints, roots: Ints) -> None:
    for root in roots:
        number = int(root)
        while number != NONE:
            push(free, number)
            number = nodes[number].next


@compiled
def _paths(nodes: Array, last: Ints, start: int) -> tuple[Ints, Ints, Floats, Ints, Floats]:
    lengths, sums, longest = np.empty(len(last), np.int64), np.empty(len(last), np.float64), start
    for row in range(len(last)):
        lengths[row], sums[row] = nodes[last[row]].depth, nodes[last[row]].sum
        longest = max(longest, lengths[row])
    shape = len(last), longest - start
    tokens, beams = np.empty(shape, np.int64), np.empty(shape, np.int64)
    logprobs = np.empty(shape, np.float64)
    for row in range(len(last)):
        node = nodes[last[row]]
        for column in range(longest - start - 1, -1, -1):
            if start + column < node.depth:
                tokens[row, column], beams[row, column] = node.token, node.beam
                logprobs[row, column] = node.logprob
                node = nodes[node.parent]
            else:
                tokens[row, column], beams[row, column], logprobs[row, column] = NONE, NONE, 0
    return tokens, beams, logprobs, lengths, sums

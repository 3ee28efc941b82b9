"""A radix tree of the prompts whose keys and values are in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..arrays import Ints

_Key = tuple[bytes | None, int]  # the salt's digest, and a run's first token


@dataclass(eq=False)
class Prefix:
    """A run of tokens after its parent's. Using it means using all its ancestors too."""

    parent: Prefix | None
    salt: bytes | None
    tokens: Ints
    slots: Ints
    users: int = 0
    children: dict[_Key, Prefix] = field(default_factory=dict)

    @property
    def key(self) -> _Key:
        return self.salt, int(self.tokens[0])


class Prefixes:
    def __init__(self) -> None:
        self.root = Prefix(None, None, np.empty(0, np.int32), np.empty(0, np.int32))
        self.idle_slots = 0
        # Least recently used first. A parent is never released before its children,
        # so the first is always a leaf.
        self._idle: dict[Prefix, None] = {}

    def follow(self, node: Prefix, tokens: Ints, salt: bytes | None) -> Prefix | None:
        """Starts using the child that holds the next of `tokens`, if there is one."""
        child = node.children.get((salt, int(tokens[0])))
        if child is None:
            return None
        length = min(len(tokens), len(child.tokens))
        differences = np.flatnonzero(tokens[:length] != child.tokens[:length])
        length = int(differences[0]) if len(differences) else length
        if child.users == 0:
            self.idle_slots -= length
        if length < len(child.tokens):
            child = self._split(node, child, length)
        self._idle.pop(child, None)
        child.users += 1
        return child

    def add(self, node: Prefix, tokens: Ints, slots: Ints, salt: bytes | None) -> Prefix:
        """Takes over `slots`, for tokens that `follow` did not find."""
        child = Prefix(node, salt, tokens.copy(), slots, users=1)
        node.children[child.key] = child
        return child

    def release(self, node: Prefix) -> None:
        while node.parent is not None:
            node.users -= 1
            if node.users == 0:
                self._idle[node] = None
                self.idle_slots += len(node.slots)
            node = node.parent

    def evict(self, count: int) -> Ints:
        """Gives up as many as `count` slots, from the end of the least recently used prompt."""
        leaf = next(iter(self._idle))
        keep = max(0, len(leaf.slots) - count)
        if keep == 0 and leaf.parent:
            del self._idle[leaf], leaf.parent.children[leaf.key]
        freed = leaf.slots[keep:]
        leaf.tokens, leaf.slots = leaf.tokens[:keep], leaf.slots[:keep]
        self.idle_slots -= len(freed)
        return freed

    @staticmethod
    def _split(parent: Prefix, child: Prefix, length: int) -> Prefix:
        head = Prefix(parent, child.salt, child.tokens[:length], child.slots[:length], child.users)
        child.parent, child.tokens, child.slots = head, child.tokens[length:], child.slots[length:]
        parent.children[head.key] = head
        head.children[child.key] = child
        return head

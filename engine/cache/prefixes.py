"""A radix tree of the prompts whose keys and values are in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from ..arrays import Ints

BLOCK = 16  # tokens


class Namespace(NamedTuple):
    """The requests that may share cached prompts, and in what units.

    A hit shows in `cached_tokens` and in the time taken. If single tokens were reused, a stranger
    could guess a prompt one token after another; a whole block cannot be guessed. Requests that
    share a `cache_salt` trust each other, so their block is one token.
    """

    tenant: str
    salt: bytes  # a digest, since a salt may be as long as a request's body
    block: int

    @classmethod
    def of(cls, tenant: str, salt: str | None) -> Namespace:
        if not salt:
            return cls(tenant, b"", BLOCK)
        return cls(tenant, sha256(salt.encode(errors="surrogatepass")).digest(), 1)

    def whole(self, tokens: int) -> int:
        """Rounds a number of tokens down to whole blocks."""
        return tokens - tokens % self.block

    def key(self, tokens: Ints) -> _Key:
        return self, tokens[: self.block].tobytes()


_Key = tuple[Namespace, bytes]  # the namespace, and the bytes of a node's first block


@dataclass(eq=False)
class PrefixNode:
    """A run of whole blocks after its parent's. Using it means using all its ancestors too."""

    parent: PrefixNode | None
    namespace: Namespace
    tokens: Ints
    slots: Ints
    users: int = 0
    children: dict[_Key, PrefixNode] = field(default_factory=dict)

    @property
    def key(self) -> _Key:
        return self.namespace.key(self.tokens)


class Prefixes:
    def __init__(self) -> None:
        self.root = PrefixNode(None, Namespace.of("", None), *np.empty((2, 0), np.int32))
        self.idle_slots = 0
        # Least recently used first. A parent is never released before its children,
        # so the first is always a leaf.
        self._idle: dict[PrefixNode, None] = {}

    def follow(self, node: PrefixNode, tokens: Ints, namespace: Namespace) -> PrefixNode | None:
        """Starts using the child that holds the next of `tokens`, if there is one."""
        child = node.children.get(namespace.key(tokens))
        if child is None:
            return None
        length = min(len(tokens), len(child.tokens))
        differences = np.flatnonzero(tokens[:length] != child.tokens[:length])
        length = namespace.whole(int(differences[0]) if len(differences) else length)
        if child.users == 0:
            self.idle_slots -= length
        if length < len(child.tokens):
            child = self._split(node, child, length)
        self._idle.pop(child, None)
        child.users += 1
        return child

    def add(self, node: PrefixNode, tokens: Ints, slots: Ints, namespace: Namespace) -> PrefixNode:
        """Adds a child for tokens that `follow` did not find. The child takes over `slots`."""
        child = PrefixNode(node, namespace, tokens.copy(), slots, users=1)
        node.children[child.key] = child
        return child

    def release(self, node: PrefixNode) -> None:
        while node.parent is not None:
            node.users -= 1
            if node.users == 0:
                self._idle[node] = None
                self.idle_slots += len(node.slots)
            node = node.parent

    def evict(self, count: int) -> Ints:
        """Evicts the last blocks of the least recently used leaf, and returns their slots.

        It frees at least `count` slots, or else the whole leaf.
        """
        leaf = next(iter(self._idle))
        keep = leaf.namespace.whole(max(0, len(leaf.slots) - count))
        if keep == 0 and leaf.parent:
            del self._idle[leaf], leaf.parent.children[leaf.key]
        freed = leaf.slots[keep:]
        leaf.tokens, leaf.slots = leaf.tokens[:keep], leaf.slots[:keep]
        self.idle_slots -= len(freed)
        return freed

    @staticmethod
    def _split(parent: PrefixNode, child: PrefixNode, length: int) -> PrefixNode:
        tokens, slots = child.tokens[:length], child.slots[:length]
        head = PrefixNode(parent, child.namespace, tokens, slots, child.users)
        child.parent, child.tokens, child.slots = head, child.tokens[length:], child.slots[length:]
        parent.children[head.key] = head
        head.children[child.key] = child
        return head

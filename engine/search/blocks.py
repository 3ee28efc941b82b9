"""Rows of logits in blocks, so that what an edit makes of them stays small beside the logits."""

from collections.abc import Iterator

from torch import Tensor

# glibc is slow to use a freed tensor's memory again, so a loop's blocks take many times this.
_CPU_VALUES = 1 << 20


def blocks(count: int, scores: Tensor) -> Iterator[slice]:
    """Cuts `count` rows as wide as those of `scores`. A GPU takes them all at once: each call
    costs it more than the memory does, and its cache was sized to leave room for the copies.
    """
    size = max(1, _CPU_VALUES // scores.shape[1] if scores.is_cpu else count)
    return (slice(start, start + size) for start in range(0, count, size))

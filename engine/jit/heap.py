"""An indexed min-heap for compiled code. Items are small integers, and any of them can be given a
new key or removed in logarithmic time.
"""

from ..arrays import NONE, Array
from .decorators import jit_helper
from .pointers import view
from .records import F64, I32, Record
from .vector import Vector, append


class _Slot(Record):
    """Slot `i` describes item `i`, and also says which item is at place `i` of the heap."""

    key: F64
    tie: I32  # orders items with equal keys
    place: I32  # NONE if the item is not in the heap
    item: I32


_SLOT = _Slot.dtype


class Heap(Record):
    slots: Vector
    size: I32


@jit_helper
def item_at(heap: Heap, place: int) -> int:
    """Returns the item at a place below `size`. Place 0 has the least key."""
    return int(view(heap.slots, _SLOT)[place].item)


@jit_helper
def least_key(heap: Heap) -> float:
    return float(view(heap.slots, _SLOT)[item_at(heap, 0)].key)


@jit_helper
def put(heap: Heap, item: int, key: float, tie: int) -> None:
    """Adds an item, or gives it a new key."""
    while len(view(heap.slots, _SLOT)) <= item:
        added = append(heap.slots, _SLOT)
        view(heap.slots, _SLOT)[added].place = NONE
    slots = view(heap.slots, _SLOT)
    slot = slots[item]
    slot.key, slot.tie = key, tie
    if slot.place == NONE:
        slot.place = heap.size
        heap.size += 1
    _sift(slots, heap.size, item, slot.place)


@jit_helper
def decrease_key(heap: Heap, item: int, key: float) -> None:
    """Does nothing if the item is not in the heap, or has a lower key already."""
    slots = view(heap.slots, _SLOT)
    if item < len(slots) and slots[item].place != NONE and key < slots[item].key:
        put(heap, item, key, slots[item].tie)


@jit_helper
def remove(heap: Heap, item: int) -> None:
    """Does nothing if the item is not in the heap."""
    slots = view(heap.slots, _SLOT)
    if item < len(slots) and slots[item].place != NONE:
        place, slots[item].place = slots[item].place, NONE
        heap.size -= 1
        if place < heap.size:
            _sift(slots, heap.size, slots[heap.size].item, place)


@jit_helper
def clear(heap: Heap) -> None:
    while heap.size:
        remove(heap, item_at(heap, heap.size - 1))


@jit_helper
def _sift(slots: Array, size: int, item: int, place: int) -> None:
    """Moves an item from `place` up or down to where its key belongs."""
    while place and _precedes(slots, item, slots[(place - 1) >> 1].item):
        _set_place(slots, slots[(place - 1) >> 1].item, place)
        place = (place - 1) >> 1
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _precedes(slots, slots[child + 1].item, slots[child].item):
            child += 1
        if not _precedes(slots, slots[child].item, item):
            break
        _set_place(slots, slots[child].item, place)
        place = child
    _set_place(slots, item, place)


@jit_helper
def _precedes(slots: Array, item: int, other: int) -> bool:
    first, second = slots[item], slots[other]
    return bool(first.key < second.key or (first.key == second.key and first.tie < second.tie))


@jit_helper
def _set_place(slots: Array, item: int, place: int) -> None:
    slots[place].item, slots[item].place = item, place

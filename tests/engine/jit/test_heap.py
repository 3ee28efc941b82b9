import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine.jit.decorators import compiled
from hornbeam.engine.jit.heap import Heap, clear, decrease_key, item_at, put, remove
from hornbeam.engine.jit.vector import free

PUT, DECREASE, REMOVE, CLEAR = range(4)


@compiled
def run(heaps, operations, firsts):
    """Notes the first item after each operation, and last the items in the order they leave."""
    heap = heaps[0]
    for at in range(len(operations)):
        kind, item, key = operations[at, 0], operations[at, 1], float(operations[at, 2])
        if kind == PUT:
            put(heap, item, key, -item)
        elif kind == DECREASE:
            decrease_key(heap, item, key)
        elif kind == REMOVE:
            remove(heap, item)
        else:
            clear(heap)
        firsts[at] = item_at(heap, 0) if heap.size else -1
    count = len(operations)
    while heap.size:
        firsts[count] = item_at(heap, 0)
        remove(heap, firsts[count])
        count += 1
    free(heap.slots)
    return count


KINDS = st.sampled_from([PUT] * 12 + [DECREASE, REMOVE] * 4 + [CLEAR])


@settings(max_examples=200)
@given(st.lists(st.tuples(KINDS, st.integers(0, 60), st.integers(0, 9)), min_size=20, max_size=90))
def test_the_heap_orders_its_items_as_sorting_does(operations):
    keys, expected = {}, []

    def in_order():
        return sorted(keys, key=lambda item: (keys[item], -item))

    for kind, item, key in operations:
        if kind == PUT or (kind == DECREASE and key < keys.get(item, 0)):
            keys[item] = key
        elif kind == REMOVE:
            keys.pop(item, None)
        elif kind == CLEAR:
            keys.clear()
        expected += in_order()[:1] or [-1]
    firsts = np.empty(2 * len(operations), np.int64)
    count = run(np.zeros(1, Heap.dtype), np.array(operations), firsts)
    assert firsts[:count].tolist() == expected + in_order()

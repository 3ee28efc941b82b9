"""Free numbers as a stack in one array, for Python and compiled code alike.

Element 0 is the stack's height, and so also the index of its top.
"""

import numpy as np

from ..arrays import Ints
from ..jit.decorators import jit_helper


def full_stack(count: int) -> Ints:
    """Holds 0 to `count - 1`, and hands them out in that order."""
    return np.arange(count, -1, -1, dtype=np.int32)


@jit_helper
def push(stack: Ints, number: int) -> None:
    stack[0] += 1
    stack[stack[0]] = number


@jit_helper
def pop(stack: Ints) -> int:
    stack[0] -= 1
    return int(stack[stack[0] + 1])

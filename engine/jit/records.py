"""Typed records: the structs that Python and compiled code share."""

import math
import struct
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, get_type_hints

import numpy as np

from ..arrays import Array
from .pointers import address_of

# The types of a record's fields. A field may also be another record.
Flag = Annotated[bool, np.bool_]
I8 = Annotated[int, np.int8]
I16 = Annotated[int, np.int16]
I32 = Annotated[int, np.int32]
I64 = Annotated[int, np.int64]
F32 = Annotated[float, np.float32]
F64 = Annotated[float, np.float64]
# The address and length of an array that lies outside the record. `pointers.view` reads it.
Ref = Annotated[Any, (np.int64, 2)]


class Record:
    """Declares a structured dtype. It has no instances: annotate an array's element with it.

    Compiled code reads a field as `node.token`, and Python as `node["token"]`.
    """

    dtype: ClassVar[np.dtype[np.void]]
    # For each field, its offset and a function that writes it. That is quicker than NumPy's way.
    writers: ClassVar[dict[str, tuple[int, Callable[..., None]]]]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["dtype"], hints["writers"]
        fields = [
            (name, hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.dtype)
            for name, hint in hints.items()
        ]
        cls.dtype = np.dtype(fields, align=True)
        cls.writers = {
            name: (offset, struct.Struct(_format_of(kind)).pack_into)
            for name, (kind, offset, *_) in (cls.dtype.fields or {}).items()
        }


def _format_of(kind: np.dtype[Any]) -> str:
    """Returns a field's format for the `struct` module. A nested record is bytes."""
    return f"{kind.itemsize}s" if kind.names else kind.base.char * math.prod(kind.shape)


class Struct:
    """Python's handle on one record. Fields start at zero, and a `Ref` as an empty array."""

    def __init__(self, kind: type[Record], **fields: object) -> None:
        self._memory: bytearray | memoryview = bytearray(kind.dtype.itemsize)
        self.array: Array = np.frombuffer(self._memory, kind.dtype)  # for compiled functions
        self.record: Any = self.array[0]
        self._writers = kind.writers
        self._kept: list[object] = []
        self.set(**fields)

    def set(self, **fields: object) -> None:
        """Writes fields. An array goes into a `Ref`, and a `Struct` is copied into a nested
        record. The arrays that the record then points at live as long as this handle.
        """
        memory, writers = self._memory, self._writers
        for name, value in fields.items():
            offset, write = writers[name]
            if type(value) is np.ndarray:
                self._kept.append(value)
                write(memory, offset, address_of(value), len(value))
            elif type(value) is Struct:
                self._kept.append(value)
                write(memory, offset, value._memory)
            else:
                write(memory, offset, value)

    def keep_alive(self, owner: object) -> None:
        """Holds on to memory that the record points at by way of another array."""
        self._kept.append(owner)

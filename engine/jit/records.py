"""Typed records: the structs that Python and compiled code share."""

from typing import Annotated, Any, ClassVar, get_type_hints

import numpy as np

from ..arrays import Array
from .pointers import reference_to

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

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["dtype"]
        fields = [
            (name, hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.dtype)
            for name, hint in hints.items()
        ]
        cls.dtype = np.dtype(fields, align=True)


class Struct:
    """Python's handle on one record. Fields start at zero, and a `Ref` as an empty array."""

    def __init__(self, kind: type[Record], **fields: object) -> None:
        # Compiled functions take this form. `np.zeros` would spend time on each field.
        self.array: Array = np.frombuffer(bytearray(kind.dtype.itemsize), kind.dtype)
        self.record: Any = self.array[0]
        self._kept: list[object] = []
        self._write(fields, is_blank=True)

    def set(self, **fields: object) -> None:
        """Writes fields. An array goes into a `Ref`, and a `Struct` is copied into a nested
        record. The arrays that the record then points at live as long as this handle.
        """
        self._write(fields, is_blank=False)

    def keep_alive(self, owner: object) -> None:
        """Holds on to memory that the record points at by way of another array."""
        self._kept.append(owner)

    def _write(self, fields: dict[str, object], is_blank: bool) -> None:
        record = self.record
        for name, value in fields.items():
            if type(value) is np.ndarray:
                self._kept.append(value)
                record[name] = reference_to(value)
            elif type(value) is Struct:
                self._kept.append(value)
                record[name] = value.record
            elif value or not is_blank:
                record[name] = value

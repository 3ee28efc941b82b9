"""Typed records: the structs that Python and compiled code share."""

from typing import Annotated, Any, ClassVar, get_type_hints

import numpy as np

# The types of a record's fields.
Flag = Annotated[bool, np.bool_]
I8 = Annotated[int, np.int8]
I16 = Annotated[int, np.int16]
I32 = Annotated[int, np.int32]
I64 = Annotated[int, np.int64]
F32 = Annotated[float, np.float32]
F64 = Annotated[float, np.float64]
# The address and length of an array that lies outside the record. See `view`.
Ref = Annotated[Any, (np.int64, 2)]


class Record:
    """Declares a structured dtype. It has no instances: annotate an array's element with it.

    Compiled code reads a field as `node.token`, and Python as `node["token"]`.
    """

    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["dtype"]
        cls.dtype = np.dtype([(name, t.__metadata__[0]) for name, t in hints.items()], align=True)

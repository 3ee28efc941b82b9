"""Reads what `torch.save` wrote, and runs none of it.

Such a file is a zip archive of tensors' bytes, and a pickle that may name any function.
`torch.load` either calls those functions or refuses the file, and a Lightning checkpoint always
names some. Here every name but those that make a tensor or a dict gives a stand-in.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

import torch
from torch import Tensor

from ...engine.errors import LoadError

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_torch_file(path: Path) -> object:
    if not is_zipfile(path):
        raise LoadError(
            f"{path} is cut short, or is no file from torch.save of torch 1.6 or later."
        )
    try:
        with ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as data:
                return _Unpickler(data, archive, folder).load()
    except Exception as error:  # A damaged pickle raises all kinds.
        raise LoadError(f"Cannot read {path} as a file from torch.save: {error}") from error


class _StandIn:
    """Takes all that a pickle can do to a class, a function or an object, and keeps nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        return

    def __call__(self, *_: object, **__: object) -> "_StandIn":
        return _StandIn()

    __setstate__ = __setitem__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: IO[bytes], archive: ZipFile, folder: str) -> None:
        super().__init__(data, encoding="latin1")
        self._archive, self._folder = archive, folder
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return self._tensor
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self._parameter
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        return _StandIn

    def persistent_load(self, description: Any) -> object:
        _, dtype, key, *_ = description
        if not isinstance(dtype, torch.dtype):
            return _StandIn()
        if key not in self._storages:
            data = bytearray(self._archive.read(f"{self._folder}/data/{key}"))
            self._storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0)
        return self._storages[key]

    def _tensor(self, storage: object, offset: int, shape: Any, stride: Any, *_: object) -> object:
        return storage.as_strided(shape, stride, offset) if isinstance(storage, Tensor) else storage

    def _parameter(self, tensor: object, *_: object) -> object:
        return tensor

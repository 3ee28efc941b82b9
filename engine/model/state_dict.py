"""A model's tensors by name, as a trainer hands them over. They are only ever read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LoadError, quote
from .lora import round_stochastically
from .support import TOWERS


class ExpectedTensor(NamedTuple):
    """A tensor of the engine's model."""

    names: list[str]  # several if it is tied
    shape: torch.Size
    dtype: torch.dtype


class Edit(NamedTuple):
    """What an adapter does to a weight: `apply(weight, *tensors)` returns a new one."""

    apply: Callable[..., Tensor]
    tensors: Sequence[Tensor]


def expected_of(network: Any) -> list[ExpectedTensor]:
    found: dict[int, ExpectedTensor] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), ExpectedTensor([], tensor.shape, tensor.dtype)).names.append(
            name
        )
    return list(found.values())


@dataclass(frozen=True)
class StateDict:
    """Both mappings go by the names that the tensors have in a plain transformers model."""

    tensors: dict[str, Tensor]
    edits: Mapping[str, Sequence[Edit]] = field(default_factory=dict)

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns values that `dtype` holds exactly, with adapters merged. It may be no copy."""
        tensor = self.tensors[name]
        if name not in self.edits:
            is_exact = tensor.dtype == dtype or tensor.dtype.itemsize < dtype.itemsize
            return tensor if is_exact else tensor.to(dtype)
        tensor = tensor.to(torch.promote_types(dtype, torch.float32))
        for apply, others in self.edits[name]:
            tensor = apply(tensor, *(other.to(tensor) for other in others))
        return round_stochastically(tensor, dtype) if dtype.itemsize == 2 else tensor

    def wait(self) -> None:
        """Waits for the GPUs that hold these tensors, on which a trainer may still be writing."""
        others = (tensor for each in self.edits.values() for e in each for tensor in e.tensors)
        for device in {t.device for t in (*self.tensors.values(), *others) if t.is_cuda}:
            torch.cuda.synchronize(device)

    def dtype_of(self, name: str) -> torch.dtype:
        """Returns the type that holds a tensor. A merged one needs more than 16 bits."""
        dtype = self.tensors[name].dtype
        return torch.promote_types(dtype, torch.float32) if name in self.edits else dtype

    def identity(self, name: str) -> tuple[int, ...]:
        """Is equal for names that are tied."""
        others = (tensor for edit in self.edits.get(name, ()) for tensor in edit.tensors)
        return self.tensors[name].data_ptr(), *(tensor.data_ptr() for tensor in others)

    def check(self, expected: Sequence[ExpectedTensor], may_round: bool) -> None:
        """Raises unless all these tensors are here. Of tied names, one gives the others."""
        tensors = self.tensors
        for names, shape, dtype in expected:
            given = [name for name in names if name in tensors]
            if not given:
                raise LoadError(f"{names[0]} is missing")
            for name in given:
                check_tensor(name, tensors[name], shape)
                if (own := self.dtype_of(name)) != dtype:
                    _check_dtype(name, own, dtype, may_round)
            if len(names) > 1:
                self._tie(names, given, dtype)

    def unused(
        self, expected: Sequence[ExpectedTensor], ignored: Collection[str] = ()
    ) -> list[str]:
        known = (name for each in expected for name in each.names)
        others = self.tensors.keys() - known - set(ignored)
        return sorted(name for name in others if set(TOWERS).isdisjoint(name.split(".")))

    def _tie(self, names: list[str], given: list[str], dtype: torch.dtype) -> None:
        first = given[0]
        for name in names:
            self.tensors.setdefault(name, self.tensors[first])
            if self.identity(name) == self.identity(first):
                continue
            if not torch.equal(self.read(name, dtype), self.read(first, dtype)):
                raise LoadError(
                    f"{first} and {name} differ, and in the engine's model they are one tensor; "
                    "make a new Engine from the model as it is now"
                )


def check_tensor(name: str, tensor: object, shape: torch.Size) -> None:
    if not isinstance(tensor, Tensor):
        raise LoadError(f"{name} is {quote(tensor)}, not a tensor")
    if not tensor.data_ptr() and shape.numel():
        raise LoadError(f"{name} holds no values here; gather a sharded or offloaded model first")
    if tensor.shape != shape:
        raise LoadError(f"{name} has the shape {list(tensor.shape)}, not {list(shape)}")


def _check_dtype(name: str, given: torch.dtype, own: torch.dtype, may_round: bool) -> None:
    if own.is_floating_point and not (given.is_floating_point and given.itemsize > 1):
        raise LoadError(f"{name} is {given}, and quantized weights are not supported")
    if not may_round and torch.promote_types(given, own) != own:
        raise LoadError(
            f"{name} needs {given}, and the engine would round it to {own}; choose its type with "
            "Options(dtype=...)"
        )

"""A device that is not the CPU, on any machine: torch's `privateuse1` backend, in Python.

Its tensors wrap real values. Like a GPU's, they cannot be mixed with the host's or read by NumPy,
and every transfer, launch and wait is counted. Registering it changes torch for good, so the tests
that use it run in a process of their own.
"""

from collections import Counter
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "second"
aten = torch.ops.aten
# On a GPU, these wait for the device to tell the size or value of their result.
WAITING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero}
WAITING |= {aten.masked_select, aten._unique2, aten.repeat_interleave}
INDEXING = {aten.index, aten.index_put, aten.index_put_}


class Backend(_DummyBackendModule):
    """What `torch.get_device_module` returns."""

    def __init__(self):
        self.counts, self.is_lost = Counter(), False

    def synchronize(self):
        self.check()
        self.counts["waits"] += 1

    def check(self):
        if self.is_lost:
            raise RuntimeError("device-side assert triggered")

    def get_amp_supported_dtype(self):
        return [torch.float16]

    class Event:
        def record(self):
            backend.check()

        def synchronize(self):
            backend.synchronize()


backend = Backend()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=torch.device(NAME, 0), **layout
        )
        tensor.host = values
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})


def _run(operation, *args, **kwargs):
    backend.check()
    kind, target = operation.overloadpacket, kwargs.get("device")
    stays = target is None or target.type == NAME
    if kind is aten.copy_:
        stays = isinstance(args[0], DeviceTensor)
        _count_copy(args[1], stays, non_blocking=any(args[2:]))
    elif kind is aten._to_copy:
        _count_copy(args[0], stays, kwargs.get("non_blocking"))
    else:
        _check_operands(operation, args, kwargs)
        backend.counts["launches"] += not (operation.is_view or "empty" in str(kind))

    wrappers = {id(t.host): t for t in tree_leaves((args, kwargs)) if isinstance(t, DeviceTensor)}
    args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": "cpu"} if target else {}))

    def wrap(value):
        if not (stays and isinstance(value, torch.Tensor)):
            return value
        return wrappers[id(value)] if id(value) in wrappers else DeviceTensor(value)

    return tree_map(wrap, result)


def _count_copy(source, to_device, non_blocking):
    if isinstance(source, DeviceTensor) != to_device:
        way = "uploads" if to_device else "downloads"
        backend.counts.update({way: 1, f"bytes of {way}": source.nbytes})
        backend.counts["waits"] += not non_blocking


def _check_operands(operation, args, kwargs):
    kind = operation.overloadpacket
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if any(not isinstance(tensor, DeviceTensor) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operation} mixes tensors of the host and the device")
    by_mask = kind in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    backend.counts["waits"] += kind in WAITING or by_mask


@cache
def register():
    """Returns the library whose functions make new tensors on the device; keep it."""
    _setup_privateuseone_for_python_backend(NAME, backend)
    library = torch.library.Library("aten", "IMPL")
    for operation in aten.empty.memory_format, aten.empty_strided.default:
        library.impl(operation, lambda *a, _op=operation, **k: _run(_op, *a, **k), "PrivateUse1")

    def arange(start, end, step=1, **kwargs):
        return _run(aten.arange.start_step, start, end, step, **kwargs)

    library.impl(aten.arange.start_step, arange, "PrivateUse1")
    library.impl(aten.arange.start, arange, "PrivateUse1")
    library.impl(aten.arange.default, lambda end, **k: arange(0, end, **k), "PrivateUse1")
    library.impl(
        "_copy_from", lambda a, b, wait=False: _run(aten.copy_.default, b, a), "PrivateUse1"
    )
    return library

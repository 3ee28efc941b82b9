"""Chooses the device, dtype and kernels. The fast kernels are imported only when chosen."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from ..errors import LoadError, quote
from ..options import Options
from . import reference
from .check import check_select
from .interface import Kernels, Select


@dataclass(frozen=True)
class BatchLimits:
    """The batch sizes and the pipelining that suit a device."""

    batch_tokens: int  # the most tokens in one forward pass
    cheap_tokens: int  # Up to about this many, a pass takes as long as reading the weights does.
    passes_ahead: int  # how many passes are launched while the host is busy with other work


_CPU_LIMITS, _GPU_LIMITS = BatchLimits(2048, 32, 0), BatchLimits(8192, 256, 2)


def choose_batch_limits(device: torch.device, options: Options) -> BatchLimits:
    batch_limits = _CPU_LIMITS if device.type == "cpu" else _GPU_LIMITS
    return replace(batch_limits, batch_tokens=options.max_batch_tokens or batch_limits.batch_tokens)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {quote(name)}.")
    if int(number or 0) >= torch.cuda.device_count():
        raise LoadError(f"--device {name}: torch finds {torch.cuda.device_count()} CUDA devices.")
    device = torch.device("cuda", int(number or 0))
    torch.cuda.set_device(device)
    # This thread gets a stream of its own. The default one has the pointer 0, from which a plugin's
    # `ExternalStream` would make another stream.
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())
    return device


def device_error(device: torch.device) -> RuntimeError | None:
    """Returns the error that has left the device unusable, if any.

    After a failed assertion or an illegal address in a kernel, every CUDA call fails.
    """
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        return error
    return None


def choose_dtype(name: str, device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Returns the dtype to run in. `auto` picks one that holds `stored` weights exactly."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    runs_as_stored = device.type == "cuda" and (
        stored != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    )
    return stored if runs_as_stored else torch.promote_types(stored, torch.float32)


def multiprocessors(device: torch.device) -> int:
    """Returns a GPU's number of streaming multiprocessors, or 0 for a CPU."""
    if device.type != "cuda":
        return 0
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def runs_triton(device: torch.device, dtype: torch.dtype, options: Options) -> bool:
    """Whether the forward pass uses Triton. Its float32 sums are too coarse for float64."""
    return options.enable_model_kernels and dtype != torch.float64 and multiprocessors(device) > 0


def model_kernels(device: torch.device, dtype: torch.dtype, options: Options) -> Kernels:
    if options.quantize and multiprocessors(device):
        raise LoadError(f"--quantize {options.quantize} runs only with --device cpu")
    if runs_triton(device, dtype, options):
        _require_triton("--no-enable-model-kernels")
        from .cuda.layers import TritonKernels

        return TritonKernels(dtype, multiprocessors(device))
    if options.enable_model_kernels and dtype in (torch.bfloat16, torch.float32):
        from .cpu.layers import CpuKernels

        return CpuKernels(dtype, quantize=options.quantize is not None)
    if options.quantize:
        raise LoadError(f"--quantize {options.quantize} needs --dtype bfloat16 or float32")
    return reference.ReferenceKernels(dtype)


def select_kernel(device: torch.device, options: Options) -> Select:
    if not options.enable_beam_search_kernel:
        return reference.select
    if multiprocessors(device):
        _require_triton("--no-enable-beam-search-kernel")
        from .cuda.select import select
    else:
        from .cpu.select import select
    check_select(select, device)  # which also compiles it
    return select


def _require_triton(flag: str) -> None:
    if find_spec("triton") is None:
        raise LoadError(f"The GPU kernels need Triton; install it, or use {flag}.")

"""Which device, dtype and kernels run. The fast ones are imported only when they are chosen."""

import torch

from ..errors import LoadError, quote
from ..options import Options
from . import reference
from .host import cpu_quota
from .interface import Kernels, Select


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        if (quota := cpu_quota()) and quota < torch.get_num_threads():
            torch.set_num_threads(quota)
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {quote(name)}.")
    if int(number or 0) >= torch.cuda.device_count():
        raise LoadError(f"--device {name}: torch finds {torch.cuda.device_count()} CUDA devices.")
    device = torch.device("cuda", int(number or 0))
    torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def model_kernels(device: torch.device, dtype: torch.dtype, options: Options) -> Kernels:
    return reference.ReferenceKernels(dtype)


def select_kernel(device: torch.device, options: Options) -> Select:
    return reference.select

"""How an engine is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal

from .errors import LoadError
from .plain import convert_fields

# These fields skip type conversion, since their loaders also take a path or a torch.device.
_NAMES = ("adapter", "device", "catalog_dir", "draft_model")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the `hornbeam serve` flag of the same name."""

    adapter: str | None = None
    device: str = "auto"
    threads: int | None = None  # None takes the cores that the process can use
    dtype: Literal["auto", "bfloat16", "float16", "float32", "float64"] = "auto"
    quantize: Literal["int8"] | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    max_batch_tokens: int | None = None  # None picks a default for the device
    max_beam_width: int = 4096
    max_queue: int | None = None
    max_catalog_bytes: int = 4 << 30
    catalog_dir: str | PathLike[str] | None = None
    catalog_dir_read_only: bool = False
    reload_at_start: bool = False
    max_logits_bytes: int = 1 << 30
    # Name to `module:attr`, `file.py:attr`, or the function or class itself.
    plugins: Mapping[str, object] = field(default_factory=dict)
    chat_template: str | None = None  # the template's text
    speculate: Literal["lookup", "lookahead", "draft"] | None = None
    draft_model: str | None = None
    draft_tokens: int | None = None  # 0 turns every kind of draft off
    enable_generation_config: bool = True
    enable_beam_search_kernel: bool = True
    enable_model_kernels: bool = True
    enable_cuda_graphs: bool = True
    enable_prefix_cache: bool = True

    def __post_init__(self) -> None:
        convert_fields(self, skip=_NAMES, error=LoadError)
        least = {
            "threads": 1,
            "max_context": 2,
            "cache_tokens": 1,
            "max_batch_tokens": 1,
            "max_beam_width": 1,
            "max_queue": 1,
            "max_catalog_bytes": 1,
            "max_logits_bytes": 1,
            "draft_tokens": 0,
        }
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise LoadError(f"--{name.replace('_', '-')} must be at least {bound}.")
        if self.catalog_dir_read_only and self.catalog_dir is None:
            raise LoadError("--catalog-dir-read-only needs --catalog-dir.")
        if self.speculate == "draft" and self.draft_model is None:
            raise LoadError("--speculate draft needs --draft-model.")
        if self.speculate != "draft" and self.draft_model is not None:
            raise LoadError("--draft-model needs --speculate draft.")
        if self.speculate and self.draft_tokens == 0:
            raise LoadError("--draft-tokens 0 turns drafts off, which contradicts --speculate.")
        if self.quantize and not self.enable_model_kernels:
            raise LoadError("--quantize contradicts --no-enable-model-kernels.")

"""Copies a trainer's module into a plain transformers model, which the engine can take apart."""

from copy import deepcopy
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import LoadError
from . import check
from .checkpoint import auto_class
from .peft_layers import PeftLayers
from .state_dict import ExpectedTensor, StateDict, check_tensor, expected_of
from .support import drop_towers, refuse_unsupported

# Where DistributedDataParallel, torch.compile and peft keep the module that they wrap.
WRAPPED = ("module", "_orig_mod", "base_model", "model")
_WRAPPERS = ("torch.", "peft.")  # Any other wrapper may compute something of its own.


def unwrapped(module: Any) -> Any:
    for config in getattr(module, "peft_config", {}).values():
        if config.is_prompt_learning:
            raise LoadError(f"its adapter is of type {config.peft_type.value}, not LORA")
    if isinstance(module, PreTrainedModel):
        return module
    children = dict(module.named_children())
    inner = next((children[name] for name in WRAPPED if name in children), None)
    if inner is None or not type(module).__module__.startswith(_WRAPPERS):
        raise LoadError(f"{type(module).__name__} is no transformers model; pass the one inside it")
    return unwrapped(inner)


class InMemory:
    """The counterpart of `Checkpoint` for a module. Only its config and tensors are taken."""

    def __init__(self, module: nn.Module) -> None:
        self._module = unwrapped(module)
        refuse_unsupported(self._module.config)
        if not self._module.can_generate():
            raise LoadError("it has no language-model head")
        layers = PeftLayers(self._module)
        buffers = dict(self._module.named_buffers(remove_duplicate=False))
        self.saved = layers.apply(self._module.state_dict(keep_vars=True))
        self._buffers = layers.renamed(buffers)
        self.unused: list[str] = []  # its tensors that a plain model lacks, once it has been read

    @property
    def device(self) -> str:
        """The GPU that it is on, or else the CPU."""
        return next((str(t.device) for t in self.saved.tensors.values() if t.is_cuda), "cpu")

    def stored_dtype(self) -> torch.dtype:
        names = (name for name in self.saved.tensors if name.endswith("weight"))
        return reduce(torch.promote_types, {*map(self.saved.dtype_of, names)})

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        module, config = self._module, deepcopy(self._module.config)
        with torch.device("meta"):  # Nothing is allocated, and no random number is drawn.
            auto = auto_class(config)
            network = auto.from_config(config, dtype=dtype, attn_implementation="eager")
        drop_towers(network)
        network.generation_config = deepcopy(module.generation_config)
        _fill(network.eval(), self.saved, self._buffers, device)
        self.unused = self.saved.unused(expected_of(network))
        if self.unused or _has_own_code(module):
            _compare(module, network, {name: self.saved.tensors[name] for name in self.unused})
        return network


def _fill(network: Any, saved: StateDict, buffers: dict[str, Tensor], device: torch.device) -> None:
    """Gives a blank network copies of the tensors, tied exactly where the originals are."""
    widened = set(network._keep_in_fp32_modules or ()) if network.dtype == torch.float16 else set()
    copies: dict[tuple[int, ...], nn.Parameter] = {}
    for name, blank in list(network.named_parameters(remove_duplicate=False)):
        dtype = blank.dtype if widened.isdisjoint(name.split(".")) else torch.float32
        saved.check([ExpectedTensor([name], blank.shape, dtype)], may_round=True)
        if (identity := saved.identity(name)) not in copies:
            values = saved.read(name, dtype).to(device, dtype, copy=True)
            copies[identity] = nn.Parameter(values.contiguous(), requires_grad=False)
        _set(network, name, copies[identity])
    for name, blank in list(network.named_buffers(remove_duplicate=False)):
        if name not in buffers:
            raise LoadError(f"{name} is missing")
        check_tensor(name, buffers[name], buffers[name].shape)
        _set(network, name, buffers[name].to(device, blank.dtype, copy=True))


def _set(network: Any, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, tensor)


def _has_own_code(module: nn.Module) -> bool:
    """Whether a subclass, a hook or a patch may change what the architecture computes."""
    return any(
        not getattr(part.forward, "__module__", "").startswith(("transformers.", *_WRAPPERS))
        or part._forward_hooks
        or part._forward_pre_hooks
        for part in module.modules()
    )


def _compare(module: Any, network: Any, unused: dict[str, Tensor]) -> None:
    """Raises unless a module gives the plain model's logits, as one with its own loss does."""
    modes, plain = {part: part.training for part in module.modules()}, type(network).__name__
    trained = {name: tensor for name, tensor in unused.items() if tensor.requires_grad}

    def forward(**inputs: Any) -> Any:
        """A tensor that begins as zeros changes no logit yet, but it has a gradient."""
        with torch.set_grad_enabled(bool(trained)):
            # Called through its class, it runs without the autocast that a trainer wraps it in.
            output = type(module).forward(module, **inputs)
            total = output.logits.sum()
        if total.requires_grad:
            gradients = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
            for name, gradient in zip(trained, gradients, strict=True):
                if gradient is not None:
                    raise LoadError(f"its logits depend on {name}, which a {plain} lacks")
        return output

    try:
        for part in modes:
            part.training = False
        error = check.error_of(forward, module.device, network)
    finally:
        for part, mode in modes.items():
            part.training = mode
    if not error < check.tolerance(min(module.dtype.itemsize, network.dtype.itemsize)):
        raise LoadError(
            f"its logits differ by {error:.1%} from those of a {plain} with the same weights. "
            f"Hornbeam runs only that, so pass a {plain}"
        )

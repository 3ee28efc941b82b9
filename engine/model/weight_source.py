"""Where a model's weights come from after it has loaded: an update, or waking from sleep."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..errors import LoadError, quote
from .in_memory import WRAPPED, unwrapped
from .peft_layers import PeftLayers
from .state_dict import ExpectedTensor, StateDict

Given = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class Origin:
    """What a model's weights were read from."""

    read: Callable[[], Given]
    # The last module. A state dict does not say how to merge its adapters, but this does.
    module: nn.Module | None = None
    unused: Collection[str] = ()  # tensors of a subclass that are known not to change its logits


class WeightSource:
    def __init__(self, origin: Origin, expected: Sequence[ExpectedTensor], may_round: bool) -> None:
        self._origin, self._expected, self._may_round = origin, expected, may_round

    def again(self) -> StateDict:
        """Reads the last source as it is now."""
        return self._checked(self._origin.read())

    def replace(self, given: Given) -> StateDict:
        """Makes `given` the source, unless it does not fit the model."""
        state = self._checked(given)
        module = given if isinstance(given, nn.Module) else self._origin.module
        self._origin = Origin(lambda: given, module, self._origin.unused)
        return state

    def forget(self) -> None:
        """Lets go of the trainer's objects."""
        self._origin = Origin(dict)

    def _checked(self, given: Given) -> StateDict:
        try:
            state = self._read(given)
            if unused := state.unused(self._expected, self._origin.unused):
                is_peft = any(".lora_" in name for name in unused)
                advice = "; for peft, pass the module itself" * is_peft
                raise LoadError(f"the model has no place for {unused[0]}{advice}")
            state.check(self._expected, self._may_round)
        except LoadError as error:
            raise LoadError(f"Cannot take these weights: {error.message}.", "weights") from None
        return state

    def _read(self, given: object) -> StateDict:
        if isinstance(given, nn.Module):
            module = unwrapped(given)
            return PeftLayers(module).apply(module.state_dict(keep_vars=True))
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise LoadError(f"{quote(given)} is neither a module nor a state dict")
        last = self._origin.module
        layers = PeftLayers(None if last is None else unwrapped(last))
        return layers.apply(self._without_wrappers(given))

    def _without_wrappers(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Takes off the prefixes that wrappers have put before all the names."""
        own = {name.partition(".")[0] for each in self._expected for name in each.names}
        while len(tops := {name.partition(".")[0] for name in tensors}) == 1:
            # A model's own names may all begin with "model" too, if its head is left out as tied.
            inner = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
            is_own = tops <= own and not any(name.partition(".")[0] in own for name in inner)
            if is_own or tops.isdisjoint(WRAPPED):
                break
            tensors = inner
        return tensors

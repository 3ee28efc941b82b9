"""Where a model's weights come from after it has loaded: an update, or waking from sleep."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from ..errors import LoadError, quote
from .in_memory import WRAPPED, unwrapped
from .peft_layers import PeftLayers
from .state_dict import Expected, StateDict

Given = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class Origin:
    """What a model's weights were read from."""

    read: Callable[[], Given]
    # A state dict does not say how to merge its adapters, so the last module's layers do.
    peft_layers: PeftLayers = field(default_factory=PeftLayers)
    unused: Collection[str] = ()  # tensors of a subclass that are known not to change its logits
    has_trainer: bool = False  # The process is a trainer's.


class WeightSource:
    def __init__(self, origin: Origin, expected: Sequence[Expected], may_round: bool) -> None:
        self._origin, self._expected, self._may_round = origin, expected, may_round

    def again(self) -> StateDict:
        """Reads the last source as it is now."""
        return self._checked(self._origin.read())[0]

    def replace(self, given: Given) -> StateDict:
        """Makes `given` the source, unless it does not fit the model."""
        given = dict(given) if isinstance(given, Mapping) else given
        state, layers = self._checked(given)
        self._origin = replace(self._origin, read=lambda: given, peft_layers=layers)
        return state

    def _checked(self, given: Given) -> tuple[StateDict, PeftLayers]:
        try:
            state, layers = self._read(given)
            unused = state.unused(self._expected, self._origin.unused)
            if adapted := [name for name in unused if ".base_layer." in name]:
                raise LoadError(f"{adapted[0]} belongs to a peft module; pass the module itself")
            state.check(self._expected, self._may_round)
            if unused:
                raise LoadError(f"the model has no place for {unused[0]}")
        except LoadError as error:
            raise LoadError(f"Cannot take these weights: {error.message}.", "weights") from None
        return state, layers

    def _read(self, given: object) -> tuple[StateDict, PeftLayers]:
        if isinstance(given, nn.Module):
            layers = PeftLayers(module := unwrapped(given))
            return layers.apply(module.state_dict(keep_vars=True)), layers
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise LoadError(f"{quote(given)} is neither a module nor a state dict")
        layers = self._origin.peft_layers
        return layers.apply(self._without_wrappers(given)), layers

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

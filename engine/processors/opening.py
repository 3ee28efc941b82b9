"""The constraints that say how an output begins. They decide together where it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..model.place import Place, find_place
from ..params import Prompt
from .base import Constraint, Processor, Setting
from .registry import Registry

Spec = str | Mapping[str, Any]

# None of them reads the prompt's tokens, so they can be built before those are settled.
_OPENERS = ("catalog", "force_prefix", "grammar", "json_schema", "regex")


@dataclass(frozen=True)
class Opening:
    place: Place
    constraints: dict[int, Processor]  # by their index in `logits_processors`


def build_opening(
    prompt: Prompt, specs: Sequence[Spec], setting: Setting, registry: Registry
) -> Opening:
    """`setting` has the place as given, which stands if no constraint needs another."""
    openers = {at: spec for at, spec in enumerate(specs) if _name(spec) in _OPENERS}
    if not openers:
        return Opening(setting.place, {})
    place = find_place(prompt, setting.vocabulary)
    built = {
        at: registry.build(spec, replace(setting, place=place)) for at, spec in openers.items()
    }
    fitting = [at for at, it in built.items() if isinstance(it, Constraint) and it.fits_place]
    moves_space = place.lead != setting.place.lead or place.prompt is not None
    if len(fitting) == len(built) or not moves_space:
        return Opening(place, built)
    return Opening(
        setting.place, built | {at: registry.build(specs[at], setting) for at in fitting}
    )


def _name(spec: Spec) -> object:
    return spec if isinstance(spec, str) else spec.get("name")

"""What a recommender folder gives a request that does not say: its catalog and scoring rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..params import AnyPrompt, History, Params, RankParams
from ..processors.specs import Spec, arguments_of, name_of
from ..recommender import ITEMS, Recommender
from .generation import is_free_text


def with_defaults(
    params: Params | RankParams, prompts: Sequence[AnyPrompt], recommender: Recommender
) -> Params | RankParams:
    if isinstance(params, RankParams):
        catalog = ITEMS if params.catalog is None and params.candidates is None else params.catalog
        rule = params.softmax_over or recommender.softmax_over
        return replace(params, catalog=catalog, softmax_over=rule)
    specs, at = list(params.logits_processors), first_catalog(params)
    if at is not None:
        specs[at] = _filled(specs[at], recommender)
    elif is_free_text(params) or any(isinstance(prompt, History) for prompt in prompts):
        specs.append(_filled("catalog", recommender))
    return replace(params, logits_processors=specs)


def first_catalog(params: Params) -> int | None:
    """Returns the index of the `catalog` processor that names the outputs, if there is one."""
    names = list(map(name_of, params.logits_processors))
    return names.index("catalog") if "catalog" in names else None


def _filled(spec: Spec, recommender: Recommender) -> Spec:
    whole = {"name": spec} if isinstance(spec, str) else spec
    if not isinstance(whole.get("args"), Mapping | None):
        return spec  # It is refused when it is checked.
    args = {"softmax_over": recommender.softmax_over, **arguments_of(spec)}
    if args.get("name") is None and args.get("entries") is None:
        args["name"] = ITEMS
    return {**whole, "args": args}

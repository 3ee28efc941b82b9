"""Wraps each plugin shape as a `Processor`. A faulty plugin fails only its own request."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Ints
from ..errors import InvalidRequest, PluginError, quote
from ..kernels.transfer import download, upload
from ..params import Params
from .base import Plan, Processor, Remembering, Setting

log = logging.getLogger(__name__)


class Adapter(Processor):
    is_plugin = True
    treats_rows_independently = False

    def __init__(self, name: str, plugin: Any, setting: Setting, lowers: bool) -> None:
        self.name, self.only_lowers_scores = name, lowers
        self._plugin, self._setting = plugin, setting

    def apply(self, states: Array, scores: Tensor) -> Tensor:
        shape = scores.shape
        result = self._guarded(self._call, states, scores)
        if not isinstance(result, Tensor) or result.shape != shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise self._error(f"returned {got} in place of scores of shape {list(shape)}")
        # A copy: the plugin may keep what it returned, and the next processor edits in place.
        result = result.to(scores, copy=result is not scores)
        if not result.max() < torch.inf:  # The maximum is NaN if any value is.
            raise self._error("returned NaN or +inf")
        return result

    def _call(self, states: Array, scores: Tensor) -> Any:
        raise NotImplementedError

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            # The exception's text may quote the prompt, so it goes to the caller, not the log.
            log.warning("The plugin %s raised %s", self.name, type(error).__name__)
            raise self._error(f"raised {type(error).__name__}: {quote(str(error), 300)}") from error

    def _error(self, what: str) -> PluginError:
        return PluginError(f"The plugin {self.name} {what}.", "logits_processors")


class _WithHistories(Remembering, Adapter):
    def _histories(self, states: Array) -> Ints:
        return np.concatenate([np.tile(self._setting.history, (len(states), 1)), states], axis=1)


class TransformersShape(_WithHistories):
    def _call(self, states: Array, scores: Tensor) -> Any:
        return self._plugin(upload([self._histories(states)], scores.device)[0], scores)


class TensorRtShape(_WithHistories):
    """TensorRT-LLM's two backends have one signature, and lay out their logits differently."""

    def __init__(
        self,
        name: str,
        plugin: Any,
        setting: Setting,
        lowers: bool,
        layout: str,
        takes_client_id: bool,
    ) -> None:
        """`layout` is the `@` suffix of the plugin's target: "tensorrt", "tensorrt-torch" or ""."""
        super().__init__(name, plugin, setting, lowers)
        self._layout, self._client_id = layout, (None,) * takes_client_id

    def check(self, params: Params) -> None:
        """Requires a layout for more than one row, where a wrong guess would edit other beams.

        For one row the two layouts are the same.
        """
        if params.max_rows > 1 and not self._layout:
            raise InvalidRequest(
                f"The plugin {self.name} has TensorRT-LLM's signature, which does not tell how it "
                "reads several beams or samples. The server must name its layout: end its target "
                "with @tensorrt for logits of [1, rows, vocab], or with @tensorrt-torch for "
                "[rows, 1, vocab].",
                "logits_processors",
            )

    def _call(self, states: Array, scores: Tensor) -> Any:
        stream = torch.cuda.current_stream(scores.device).cuda_stream if scores.is_cuda else None
        histories, axis = self._histories(states).tolist(), int(self._layout == "tensorrt-torch")
        logits = scores.unsqueeze(axis)
        result = self._plugin(self._setting.number, logits, histories, stream, *self._client_id)
        if result is None:
            return scores
        is_like_logits = isinstance(result, Tensor) and result.shape == logits.shape
        return result.squeeze(axis) if is_like_logits else result


class NumpyShape(_WithHistories):
    treats_rows_independently = True

    def _call(self, states: Array, scores: Tensor) -> Any:
        rows = zip(self._histories(states).astype(np.intc), download([scores])[0], strict=True)
        results = [self._plugin(history, row) for history, row in rows]
        return None if results[0] is None else torch.from_numpy(np.stack(results))


class NativeShape(Adapter):
    def initial(self, plan: Plan) -> Array:
        return np.fromiter([self._guarded(self._plugin.initial)], object)

    def advance(self, states: Array, tokens: Ints) -> Array:
        pairs = zip(states, tokens.tolist(), strict=True)
        return np.fromiter([self._guarded(self._plugin.advance, *pair) for pair in pairs], object)

    def _call(self, states: Array, scores: Tensor) -> Any:
        return self._plugin.apply(states.tolist(), scores)

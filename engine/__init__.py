"""Hornbeam's engine, for use without HTTP. These names are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import HornbeamError
from .options import Options
from .outputs.dataframes import to_dataframe
from .params import Chat, History, Params, RankParams
from .results import Output, Progress, RankResult, Result

__all__ = [
    "Chat",
    "Engine",
    "History",
    "HornbeamError",
    "Options",
    "Output",
    "Params",
    "Progress",
    "RankParams",
    "RankResult",
    "Result",
    "evaluate",
    "to_dataframe",
    "to_tensors",
]

if TYPE_CHECKING:
    from .engine import Engine
    from .evaluation.evaluate import evaluate
    from .outputs.tensors import to_tensors
else:
    _LATE = {
        "Engine": ".engine",
        "evaluate": ".evaluation.evaluate",
        "to_tensors": ".outputs.tensors",
    }

    def __getattr__(name: str) -> object:
        """These bring in torch, which takes seconds. A server opens its port before that."""
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LATE[name], __name__), name)

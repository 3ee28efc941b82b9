"""Hornbeam's engine, for use without HTTP. These names are its whole public interface."""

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
    "to_dataframe",
]

if TYPE_CHECKING:
    from .engine import Engine
else:

    def __getattr__(name: str) -> type:
        """`Engine` brings in torch, which takes seconds. A server opens its port before that."""
        if name != "Engine":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .engine import Engine

        return Engine

"""Hornbeam's engine, for use without HTTP. These names are its whole public interface."""

from .errors import HornbeamError
from .options import Options
from .params import Chat, Params
from .results import Output, Progress, Result
from .worker import Engine

__all__ = ["Chat", "Engine", "HornbeamError", "Options", "Output", "Params", "Progress", "Result"]

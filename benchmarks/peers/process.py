"""Peers as processes: each has its own thread pool, and two have their own environment."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ..method import Load, Timing

ROOT = Path(__file__).parents[2]
_OWN_PYTHON = ROOT / ".venv-peers/bin/python"  # from `make bench-peers`

PEERS = ("transformers", "ctranslate2", "openvino")


class Peer:
    """Talks to `worker.py`, a line of JSON at a time."""

    def __init__(self, process: subprocess.Popen[str], patience: float) -> None:
        self._process, self._patience = process, patience
        self.label: str = self._receive()["label"]

    def time(self, load: Load) -> Timing:
        print(json.dumps(asdict(load)), file=self._process.stdin, flush=True)
        seconds = self._receive()["seconds"]
        return Timing(seconds, is_final=seconds > self._patience)

    def _receive(self) -> dict:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"This peer failed; its error is above: {self._process.args}")
        return json.loads(line)


def is_installed(name: str) -> bool:
    return _python(name).exists()


@contextmanager
def start(name: str, model: str, dtype: str, patience: float = float("inf")) -> Iterator[Peer]:
    command = [str(_python(name)), "-m", "benchmarks.peers.worker", name, model, dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield Peer(process, patience)
        finally:
            process.kill()


def _python(name: str) -> Path:
    return _OWN_PYTHON if name in ("ctranslate2", "openvino") else Path(sys.executable)

"""A `hornbeam serve` process, and a client that sleeps in `recv` while the server works."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from .method import Load, Timing

Json = dict[str, Any]

HORNBEAM = str(Path(sys.executable).with_name("hornbeam"))
DTYPE = "float32"  # the default on a CPU; the peers run in it too

# For a server that is sent the same prompt by several entrants.
NO_REUSE = "--no-enable-prefix-cache"
NO_DRAFTS = "--draft-tokens=0"


class Server:
    def __init__(self, pid: int, address: str) -> None:
        self._pid, self._address = pid, address

    def send(self, method: str, path: str, bodies: Sequence[bytes]) -> tuple[float, list[bytes]]:
        """Sends all, then reads all. The clock covers no connecting, and no JSON on this side."""
        with ExitStack() as stack:
            links = [stack.enter_context(closing(HTTPConnection(self._address))) for _ in bodies]
            for link in links:
                link.connect()
            start, answers = time.perf_counter(), []
            for link, body in zip(links, bodies, strict=True):
                link.request(method, path, body, {"Content-Type": "application/json"})
            for link in links:
                response = link.getresponse()
                answers.append(response.read())
                if response.status != 200:
                    raise RuntimeError(f"{method} {path}: {answers[-1].decode()}")
            return time.perf_counter() - start, answers

    def generate(self, *requests: Json) -> tuple[Timing, list[Json]]:
        bodies = [json.dumps(request).encode() for request in requests]
        before = self.metric("forward_passes_total")
        seconds, answers = self.send("POST", "/generate", bodies)
        passes = self.metric("forward_passes_total") - before
        return Timing(seconds, passes), [_response(answer) for answer in answers]

    def time(self, load: Load, **fields: Any) -> Timing:
        fields |= {"beam_width": load.width, "min_tokens": load.tokens, "max_tokens": load.tokens}
        timing, responses = self.generate(*({"prompt": p} | fields for p in load.prompts))
        load.check([output["token_ids"] for r in responses for output in r["outputs"]])
        return timing

    def metric(self, name: str) -> int:
        _, [text] = self.send("GET", "/metrics", [b""])
        return int(float(re.findall(rf"^hornbeam_{name} (\S+)", text.decode(), re.MULTILINE)[0]))

    def megabytes(self, peak: bool = False) -> float:
        """Resident memory, as Linux counts it, shared libraries included."""
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(re.findall(rf"Vm{'HWM' if peak else 'RSS'}:\s+(\d+)", status)[0]) * 1024 / 1e6

    def forget_peak(self) -> None:
        Path(f"/proc/{self._pid}/clear_refs").write_text("5")


@contextmanager
def serve(model: str, *flags: str, dtype: str = DTYPE) -> Iterator[Server]:
    command = [HORNBEAM, "serve", model, *flags]
    command += ["--device=cpu", f"--dtype={dtype}", "--port=0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"Ready at http://([\d.:]+)\"", _read(log.name))):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{_read(log.name)}")
                time.sleep(0.1)
            yield Server(process.pid, ready[1])
        finally:
            process.kill()


def _read(path: str) -> str:
    return Path(path).read_text(errors="replace")


def _response(answer: bytes) -> Json:
    """A stream's last event, before [DONE], is the whole response."""
    events = re.findall(rb"^data: (\{.*)", answer, re.MULTILINE)
    return json.loads(events[-1] if events else answer)

"""A real `hornbeam serve` process for tests."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

HORNBEAM = str(Path(sys.executable).with_name("hornbeam"))


def wait_for(condition: Callable[[], object], seconds: float = 180):
    """The first true value of `condition`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return value


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    http: httpx.Client

    @property
    def url(self) -> str:
        return str(self.http.base_url).rstrip("/")

    def logs(self) -> list[dict]:
        lines = self.log_file.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(s.value for s in samples if s.name == name and s.labels == labels)

    def wait_for(self, condition: Callable[[], object]):
        """Fails with the log if the process exits first."""

        def check():
            assert self.process.poll() is None, self.log_file.read_text()
            return condition()

        return wait_for(check)

    def wait_until_ready(self) -> None:
        self.wait_for(lambda: self.http.get("/ready").status_code == 200)


@contextmanager
def serve(
    model: str, *flags: str, env: Mapping[str, str] | None = None, wait: bool = True
) -> Iterator[Server]:
    """Serves on a free port. Without `wait`, yields as soon as the port is open."""
    with tempfile.TemporaryDirectory() as folder, httpx.Client(timeout=180) as http:
        log_file = Path(folder, "server.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [
                    "hornbeam" if "PATH" in (env or {}) else HORNBEAM,
                    "serve",
                    model,
                    "--port",
                    "0",
                    *flags,
                ],
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
            )
        try:
            server = Server(process, log_file, http)
            urls = server.wait_for(lambda: [log["url"] for log in server.logs() if "url" in log])
            http.base_url = urls[0]
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()


def events(response: httpx.Response) -> Iterator[dict | str]:
    """A stream's events, as strict JSON, and then "[DONE]"."""

    def refuse(constant: str):
        raise AssertionError(f"{constant} is not JSON.")

    for line in response.iter_lines():
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data, parse_constant=refuse)

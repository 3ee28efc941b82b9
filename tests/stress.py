"""`python -m tests.stress [REQUESTS]`: requests near their limits, against a server in 2 GB.

None may kill the server or get a 5xx, memory must return, and /health must never wait a second.
"""

import json
import multiprocessing
import string
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path

import httpx
import psutil
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.extremes import CATALOG, CATALOG_SIZE, CONTEXT, VOCABULARY, Extremes, item
from tests.server import Server, serve, wait_for
from tests.soak import check_idle
from tests.tiny import CHAT_TEMPLATE, save_model

CLIENTS = 4
CAP_MIB = 2_000_000_000 / 2**20
# Room for what stays by design, such as the logits' buffer, compiled grammars and patched entries.
MOST_KEPT_MIB = 512
FLAGS = ["--cache-tokens", "32768", "--max-logits-bytes", str(64 << 20)]


@dataclass
class Report:
    outcomes: Counter  # by route and status
    ready_mib: float
    peak_mib: float
    final_mib: float
    slowest_health: float

    @property
    def memory_returned(self) -> bool:
        return self.final_mib < self.ready_mib + MOST_KEPT_MIB


def save_large_vocabulary(folder: Path) -> str:
    """A tiny Llama whose byte-level BPE has every run of up to three letters, and many of four."""
    letters = "Ġ" + string.ascii_lowercase
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    runs = ("".join(run) for length in (2, 3, 4) for run in product(letters, repeat=length))
    merged = list(islice(runs, VOCABULARY - len(tokens)))
    numbers = {token: number for number, token in enumerate(tokens + merged)}
    bpe = Tokenizer(models.BPE(numbers, [(run[:-1], run[-1]) for run in merged]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, chat_template=CHAT_TEMPLATE, **special
    )
    return save_model(folder, tokenizer=tokenizer, max_position_embeddings=CONTEXT)


def stress(model: str, seeds: range, most_rows: int) -> Report:
    """A request for each seed. The client of one that takes over `most_rows` soon hangs up."""
    with serve(model, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as clients:
        entries = list(map(item, range(CATALOG_SIZE)))
        server.http.put(f"/catalogs/{CATALOG}", json={"entries": entries}).raise_for_status()
        process = psutil.Process(server.process.pid)
        ready = resident_mib(process)
        # In a process of its own, it does not wait for the clients' interpreter lock.
        context = multiprocessing.get_context("fork")
        peak, slowest = context.Value("d", ready), context.Value("d", 0)
        watcher = context.Process(target=watch, args=(process, server.url, peak, slowest))
        watcher.start()
        try:
            outcomes = Counter(clients.map(partial(send, server, most_rows), seeds))
        except httpx.TransportError as error:
            raise AssertionError(f"The server died, at up to {peak.value:.0f} MiB.") from error
        finally:
            watcher.kill()
        check_idle(server)
        assert server.metric("hornbeam_errors_total", code="internal_error") == 0
        server.http.delete("/catalogs/upload")
        with suppress(AssertionError):
            wait_for(lambda: resident_mib(process) < ready + MOST_KEPT_MIB, 60)
        return Report(outcomes, ready, peak.value, resident_mib(process), slowest.value)


def send(server: Server, most_rows: int, seed: int) -> tuple[str, int | str]:
    call = Extremes(seed).call()
    route = f"{call.method} {call.path.partition('?')[0]}"
    content = call.body and json.dumps(call.body)
    hangs_up = call.rows > most_rows
    timeout = httpx.Timeout(600, read=0.5 if hangs_up else 600)
    headers = {"Content-Type": "application/json", "X-Request-ID": f"seed-{seed}"}
    request = server.http.stream(
        call.method, call.path, content=content, headers=headers, timeout=timeout
    )
    try:
        with request as response:
            assert response.status_code < 500, f"Seed {seed}: {response.read()}"
            for _ in islice(response.iter_raw(), 2 if hangs_up else None):
                pass
            return route, response.status_code
    except httpx.TransportError as error:
        if hangs_up and isinstance(error, httpx.ReadTimeout):
            return route, "hang-up"
        error.add_note(f"Seed {seed}")
        raise


def watch(process: psutil.Process, url: str, peak, slowest) -> None:
    """Kills the server at the cap, as a container would, and times /health."""

    def probe() -> None:
        with httpx.Client(base_url=url, timeout=None) as http:
            while True:
                slowest.value = max(slowest.value, http.get("/health").elapsed.total_seconds())
                time.sleep(0.1)

    ThreadPoolExecutor(1).submit(probe)
    while peak.value < CAP_MIB:
        members = [process, *process.children()]  # the grammar compilers
        for _ in range(20):
            peak.value = max(peak.value, resident_mib(*members))
            time.sleep(0.05)
    process.kill()


def resident_mib(*members: psutil.Process) -> float:
    total = 0
    for member in members:
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 2**20


def main(requests: int = typer.Argument(2000), first_seed: int = 0, most_rows: int = 4096) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_large_vocabulary(Path(folder))
        report = stress(model, range(first_seed, first_seed + requests), most_rows)
    for (route, status), count in sorted(report.outcomes.items(), key=str):
        print(f"{count:6} {status:>8} {route}")
    print(f"Resident MiB: {report.ready_mib:.0f} at first, {report.peak_mib:.0f} at most,", end=" ")
    print(f"{report.final_mib:.0f} at the end. /health took at most {report.slowest_health:.2f} s.")
    if not report.memory_returned:
        raise SystemExit("Memory did not return.")
    if report.slowest_health >= 1:
        raise SystemExit("/health waited a second.")


if __name__ == "__main__":
    typer.run(main)

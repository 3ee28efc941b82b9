"""Compiles a grammar in a child process first, to see that the engine can do so safely.

llguidance counts most of its work, but not all: a few kilobytes of schema can keep it busy for
minutes or overflow its stack. A thread cannot be stopped, and its crash would kill the server.
This file is also the child's script, so it imports nothing from the package.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

IDLE_SECONDS = 30.0  # Idle children end after this long, as each holds a copy of the vocabulary.
_STACK_BYTES = 1 << 20  # far less than the threads that will run the grammar have
_WATCH_SECONDS = 0.01

Child = subprocess.Popen[bytes]


class TrialCompilers:
    """A pool of at most `size` children, which are started as they are needed."""

    def __init__(
        self, size: int, tokens: list[bytes], limits: dict[str, Any], seconds: float
    ) -> None:
        self._setup = pickle.dumps((tokens, limits, seconds))
        self._room = threading.Semaphore(size)
        self._lock = threading.RLock()  # for the two fields below
        self._idle: list[Child] = []
        self._idle_timer: threading.Timer | None = None
        weakref.finalize(self, _end_all, self._idle, self._lock)

    def survives(self, source: str) -> bool:
        """Whether compiling ends in time, with a matcher or with an error. Waits for a child."""
        with self._room:
            child = self._take_idle() or self._start()
            if survived := _ask(child, pickle.dumps(source)):
                self._keep(child)
            return survived

    def _take_idle(self) -> Child | None:
        with self._lock:
            while self._idle:
                if (child := self._idle.pop()).poll() is None:
                    return child
                _end(child)
        return None

    def _start(self) -> Child:
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        # In a session of its own, it does not get the terminal's Ctrl-C.
        child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        if not _ask(child, self._setup):
            raise RuntimeError(f"The grammar compiler exited with status {child.returncode}.")
        return child

    def _keep(self, child: Child) -> None:
        with self._lock:
            self._idle.append(child)
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = threading.Timer(IDLE_SECONDS, _end_all, [self._idle, self._lock])
            self._idle_timer.daemon = True
            self._idle_timer.start()


def _ask(child: Child, message: bytes) -> bool:
    """Sends a message, and returns whether the child survived to answer."""
    assert child.stdin and child.stdout
    with suppress(OSError):
        child.stdin.write(message)
        child.stdin.flush()
        if child.stdout.read(1):
            return True
    _end(child)
    return False


def _end(child: Child) -> None:
    child.kill()
    with suppress(OSError):  # What it has not read cannot be flushed.
        child.communicate()
    child.wait()


def _end_all(children: list[Child], lock: AbstractContextManager[Any]) -> None:
    with lock:
        while children:
            _end(children.pop())


class _Tokens:
    """A vocabulary that tokenizes nothing: only a grammar's forced text would need that."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: str) -> list[int]:
        return []


def _serve() -> None:
    """The child's main loop. One thread compiles, without the GIL, while this one times it."""
    tokens, limits, seconds = pickle.load(sys.stdin.buffer)
    tokenizer, compiler = LLTokenizer(TokenizerWrapper(_Tokens(tokens))), ThreadPoolExecutor(1)

    def compile_grammar(source: str) -> None:
        LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**limits)).compute_bitmask()

    while True:  # until the input closes, which raises
        sys.stdout.buffer.write(b".")
        sys.stdout.buffer.flush()
        compiling = compiler.submit(compile_grammar, pickle.load(sys.stdin.buffer))
        # This clock counts processor time, so a busy machine does not refuse more grammars.
        deadline = time.process_time() + seconds
        while wait([compiling], _WATCH_SECONDS).not_done:
            if time.process_time() > deadline:
                os._exit(1)


if __name__ == "__main__":
    if sys.platform != "win32":  # An overflowing stack must leave no core file.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    _serve()

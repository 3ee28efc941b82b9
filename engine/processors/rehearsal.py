"""Compiles a grammar in a child process before the engine's own process dares to.

llguidance counts most of its work, but not all: a few kilobytes of schema can keep it busy for
minutes or overflow its stack, and a thread can be neither stopped nor survived. This file is
also the child's script, so it imports nothing from the package.
"""

import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_STACK_BYTES = 1 << 20  # far less than the threads that will run the grammar have

Child = subprocess.Popen[bytes]


class Rehearsal:
    """Children are kept for the next grammar, and leave when their input closes."""

    def __init__(self, tokens: list[bytes], limits: dict[str, Any], seconds: float) -> None:
        self._setup = pickle.dumps((tokens, limits, seconds))
        self._idle: list[Child] = []
        weakref.finalize(self, _dismiss, self._idle)

    def survives(self, source: str) -> bool:
        """Whether compiling ends in time, with a matcher or with an error."""
        child, setup = self._take()
        assert child.stdin and child.stdout
        child.stdin.write(setup + pickle.dumps(source))
        child.stdin.flush()
        if child.stdout.read(1):
            self._idle.append(child)
            return True
        _dismiss([child])
        if child.returncode >= 0:  # A grammar ends it only by a signal.
            raise RuntimeError(f"The grammar compiler exited with status {child.returncode}.")
        return False

    def _take(self) -> tuple[Child, bytes]:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _dismiss([child])
            return child, b""
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        # In a session of its own, it does not get the terminal's Ctrl-C.
        child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        return child, self._setup


def _dismiss(children: list[Child]) -> None:
    for child in children:
        child.kill()
        child.communicate()


class _Tokens:
    """A vocabulary that tokenizes nothing: only a grammar's forced text would need that."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: str) -> list[int]:
        return []


def _serve() -> None:
    tokens, limits, seconds = pickle.load(sys.stdin.buffer)
    tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(tokens)))
    while True:  # until the input closes, which raises
        source = pickle.load(sys.stdin.buffer)
        # The timer counts processor time, so a busy machine refuses nothing more. Its signal kills.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**limits)).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()

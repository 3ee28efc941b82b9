"""The ledger's protocol, with plain calls in place of Ray's."""

import asyncio
import pickle
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from hornbeam.app.ledger import Ledger, LedgerStorage
from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.errors import Unavailable
from hornbeam.engine.tokenizer.vocabulary import Vocabulary


class Handle:
    def __init__(self):
        self.ledger = Ledger()

    def __getattr__(self, method):
        def remote(*arguments):
            answer = asyncio.run(getattr(self.ledger, method)(*_sent(arguments)))
            return SimpleNamespace(result=lambda timeout_s: _sent(answer))

        return SimpleNamespace(remote=remote)


def _sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def handle():
    return Handle()


@pytest.fixture
def replica(handle):
    with ExitStack() as stack:

        def replica():
            catalogs = stack.enter_context(closing(Catalogs(Vocabulary(None, 9, False), 1 << 20)))
            catalogs.versions.open(LedgerStorage(handle), "partner")
            catalogs.versions.watcher.stop()  # It looks only when asked.
            return catalogs

        yield replica


def state(catalogs):
    catalogs.versions.refresh()
    page = catalogs.entries("items")
    return page.version, [entry["id"] for entry in page.entries]


def test_a_replica_that_is_behind_makes_its_change_on_top(replica):
    first, second = replica(), replica()
    first.put("items", {"a": [1]})
    assert state(second) == (1, ["a"])
    first.patch("items", {"b": [2]})
    first.versions.merge("items")
    first.patch("items", {"c": [3]})
    second.patch("items", {"d": [4]}, ["a"])
    assert state(first) == state(second) == state(replica()) == (4, ["b", "c", "d"])
    second.delete("items")
    assert first.put("items", {"e": [5]}).version == 6


def test_a_ledger_that_restarts_gets_everything_back(replica, handle):
    first = replica()
    first.put("items", {"a": [1]})
    first.patch("items", {"b": [2]})
    handle.ledger = None
    with pytest.raises(Unavailable, match="out of reach"):
        first.patch("items", {"lost": [3]})
    handle.ledger = Ledger()
    first.patch("items", {"c": [3]})
    assert state(replica()) == (3, ["a", "b", "c"])

import pytest

from hornbeam.engine.search.rank import ranking

pytest.register_assert_rewrite("tests.engine.search.rank.cases")


@pytest.fixture
def searching(monkeypatch):
    """Small catalogs then get the search that large ones do, in many passes."""
    monkeypatch.setattr(ranking, "_SMALL_TRIE", 0)
    monkeypatch.setattr(ranking, "_LEAST_EXPANSIONS", 1)

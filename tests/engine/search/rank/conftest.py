import pytest

from hornbeam.engine.search.rank import ranking

pytest.register_assert_rewrite("tests.engine.search.rank.cases")


@pytest.fixture
def searching(monkeypatch):
    """Small catalogs then get the search that large ones do, in many passes."""
    monkeypatch.setattr(ranking, "_SMALL_TRIE", 0)
    monkeypatch.setitem(ranking._PASS_SIZE, "least_expansions", 1)
    monkeypatch.setitem(ranking._CAPPED_PASS_SIZE, "least_expansions", 1)
    monkeypatch.setitem(ranking._CAPPED_PASS_SIZE, "dive_width", 2)

"""A catalog from one release to the next: at a restart, in a reload and on a follower."""

import json
import shutil
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hornbeam.engine.catalog.storage.folder import Folder
from hornbeam.engine.catalog.storage.sources import CatalogSource
from hornbeam.engine.errors import LoadError, StorageError, Unavailable
from hornbeam.engine.options import Options
from tests.engine.catalog import model
from tests.engine.catalog.model import read_all
from tests.engine.catalog.storage.test_storage import ITEMS, PATCHED, contents, vocabulary_of
from tests.tiny import make_tokenizer


def items(shift, ids=range(6), **attributes):
    return [
        model.tidy({"id": id, "token_ids": [10 + shift, 20 + id], "attributes": attributes})
        for id in ids
    ]


def sold_out(*ids):
    return [{"id": id, "attributes": {"stock": 0}} for id in ids]


class Shop:
    """Starts and reloads servers of one folder. Each call writes new files."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._numbers = folder / "kept", stack, count()

    def source(self, entries, stock=None, name="items"):
        path = self.folder.with_name(f"{next(self._numbers)}.json")
        path.write_text(json.dumps(entries))
        if stock:
            path.with_suffix(".csv").write_text(stock)
        return CatalogSource(name, path, stock and path.with_suffix(".csv"))

    def start(self, entries, stock=None, digest="old", vocabulary=None, **options):
        sources = [self.source(entries, stock)] if entries else []
        options = {"catalog_dir": self.folder} | options
        return self.keep(model.open_release(sources, digest, vocabulary, **options))

    def follow(self, entries, **more):
        follower = self.start(entries, catalog_dir_read_only=True, **more)
        follower.versions.watcher.stop()  # It looks only when asked.
        return follower

    def stage(self, old, entries, stock=None, digest="new", vocabulary=None, more=()):
        sources = [self.source(entries, stock), *more] if entries else []
        new = self.keep(model.of_release(sources, digest, vocabulary))
        new.versions.prepare_to_succeed(old.versions, old.versions.current())
        return new

    def reload(self, old, *release, **more):
        new = self.stage(old, *release, **more)
        new.versions.succeed(old.versions, lambda: None)
        old.close()
        return new

    def keep(self, catalogs):
        return self._stack.enter_context(closing(catalogs))


@pytest.fixture
def shop(tmp_path):
    with ExitStack() as stack:
        yield Shop(tmp_path, stack)


@pytest.fixture
def patched(shop):
    """What the folder holds, once its writer has stopped."""
    with closing(shop.start(items(0))) as writer:
        writer.patch("items", sold_out(1), delete=[2])
    return model.patched(items(0), sold_out(1), [2])


def test_a_catalog_is_stored_by_its_first_patch_and_its_file_is_then_not_built(shop, monkeypatch):
    with closing(shop.start(items(0))) as writer:
        assert shop.follow(None).list() == []
        assert writer.patch("items", sold_out(1)).version == 2
    monkeypatch.delattr(CatalogSource, "read")
    assert read_all(shop.start(items(0), digest="new"), "items") == model.patched(
        items(0), sold_out(1)
    )


@pytest.mark.parametrize("release", [(items(1),), (items(0), "id,price\n1,5\n")])
def test_a_changed_file_stops_the_start_until_a_reload_is_asked_for(shop, patched, release):
    before = contents(shop.folder)
    with pytest.raises(LoadError, match=r"another release.*--reload-at-start.*--catalog-dir"):
        shop.start(*release)
    assert contents(shop.folder) == before
    with closing(shop.start(*release, reload_at_start=True)) as writer:
        expected = model.patched(release[0], sold_out(1), [2])
        expected[1]["attributes"] |= {"price": 5} if release[1:] else {}
        assert (read_all(writer, "items"), writer.describe("items").version) == (expected, 3)
    assert read_all(shop.start(*release), "items") == expected


def test_uploaded_ids_are_tied_to_their_model_and_prose_is_not(shop):
    vocabulary = vocabulary_of(make_tokenizer())
    with closing(shop.start(None, vocabulary=vocabulary)) as writer:
        writer.put("cities", ["Paris", "New York"])
    with closing(shop.start(None, digest="new", vocabulary=vocabulary)) as writer:
        writer.put("items", items(0))
    with pytest.raises(LoadError, match="'items' holds ids that were stored under another model"):
        shop.start(None, vocabulary=vocabulary)
    shop.start(None, vocabulary=vocabulary, reload_at_start=True).close()
    assert read_all(shop.start(None, vocabulary=vocabulary), "items") == items(0)


def test_a_folder_without_origins_opens_with_its_own_file_and_with_no_other(shop):
    shutil.copytree(Path(__file__).with_name("format_1"), shop.folder)
    vocabulary = vocabulary_of(make_tokenizer())
    others = [{"id": 1, "token_ids": [50]}, {"id": "two", "token_ids": [51]}, [52]]
    for start in shop.follow, shop.start:
        with pytest.raises(LoadError, match="has other entries than"):
            start(others, vocabulary=vocabulary)
        with closing(start(ITEMS, vocabulary=vocabulary)) as catalogs:
            assert (read_all(catalogs, "items"), catalogs.describe("items").version) == (PATCHED, 2)
    with pytest.raises(LoadError, match="was stored before"):  # From now on it knows exactly.
        shop.start([*ITEMS, "Rome"], vocabulary=vocabulary)


def test_a_folder_with_origins_stays_readable(shop):
    """It holds what `patched` does, in two patches. Never write it again."""
    shutil.copytree(Path(__file__).with_name("format_1_with_origin"), shop.folder)
    writer = shop.start(items(0))
    assert read_all(writer, "items") == model.patched(items(0), sold_out(1), [2])
    assert read_all(shop.reload(writer, items(1)), "items") == model.patched(
        items(1), sold_out(1), [2]
    )


@pytest.mark.parametrize("has_the_file", [True, False])
def test_a_follower_keeps_its_own_release_until_it_is_reloaded(shop, patched, has_the_file):
    old, new = (items(0), items(1)) if has_the_file else (None, None)
    writer, follower = shop.start(items(0)), shop.follow(old)
    with pytest.raises(LoadError, match="the writer first"):
        shop.stage(follower, new)
    writer = shop.reload(writer, items(1))
    writer.patch("items", sold_out(3))
    for _ in range(2):
        with pytest.raises(LoadError, match="another release"):
            follower.versions.refresh()
    assert read_all(follower, "items") == patched
    with pytest.raises(LoadError, match="another release"):
        shop.follow(old)

    follower = shop.reload(follower, new)
    writer.patch("items", sold_out(4))
    follower.versions.refresh()
    assert read_all(follower, "items") == model.patched(items(1), sold_out(1, 3, 4), [2])


def test_a_follower_that_is_ahead_takes_no_ids_from_the_writer(shop):
    writer, follower = shop.start(items(0)), shop.follow(items(1), digest="new")
    writer.patch("items", sold_out(1))
    with pytest.raises(LoadError, match="another release"):
        follower.versions.refresh()
    assert read_all(follower, "items") == items(1)


def test_partners_move_a_catalog_once_and_lose_no_patch(shop, patched):
    partners = [shop.keep(model.of_release([shop.source(items(0))], "old")) for _ in range(2)]
    for partner in partners:
        partner.open(Options(catalog_dir=shop.folder), "partner")
    staged = [shop.stage(partner, items(1)) for partner in partners]
    partners[1].patch("items", sold_out(3))
    staged[0].versions.succeed(partners[0].versions, lambda: None)
    with pytest.raises(StorageError, match="another release"):
        partners[1].patch("items", sold_out(4))
    staged[1].versions.succeed(partners[1].versions, lambda: None)
    for each in staged:
        assert read_all(each, "items") == model.patched(items(1), sold_out(1, 3), [2])
        assert each.describe("items").version == 4


@pytest.mark.parametrize("is_stored", [True, False])
def test_changes_during_a_reload_win_over_the_new_files(shop, is_stored):
    old = shop.start(items(0, stock=5), catalog_dir=shop.folder if is_stored else None)
    old.patch("items", sold_out(1))
    new = shop.stage(old, items(1, stock=7))
    old.patch("items", sold_out(2), delete=[3])
    old.put("more", [[40]])
    new.versions.succeed(old.versions, lambda: None)
    with pytest.raises(Unavailable):
        old.patch("items", sold_out(4))
    assert read_all(new, "items") == model.patched(items(1, stock=7), sold_out(2), [3])
    assert read_all(new, "more") == [{"token_ids": [40]}]


def test_a_patched_entry_is_carried_only_while_the_ids_keep_their_codes(shop, caplog):
    added = items(0, [50], stock=1)
    writer = shop.start(items(0))
    writer.patch("items", added)
    writer = shop.reload(writer, items(0, range(1, 8)))
    assert read_all(writer, "items") == items(0, range(1, 8)) + added
    writer = shop.reload(writer, items(1))
    assert read_all(writer, "items") == items(1)
    assert caplog.text.count("leaves out 1 patched entries, such as ['50']") == 1
    assert (writer.describe("items").skipped, writer.describe("items").skipped_sample) == (
        1,
        ["50"],
    )


def test_attributes_of_entries_without_ids_do_not_follow_their_tokens(shop):
    writer = shop.start([[1, 2], [3, 4]])
    writer.patch("items", [{"token_ids": [1, 2], "attributes": {"stock": 0}}])
    assert shop.reload(writer, [[1, 2], [5, 6]]).describe("items").attributes == {}


def test_a_release_with_another_tokenizer_keeps_the_attributes(shop):
    def release(*codes):
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(list(codes))
        return {"entries": dict(enumerate(codes)), "vocabulary": vocabulary_of(tokenizer)}

    writer = shop.start(**release("<a_1>", "<a_2>"))
    writer.patch("items", sold_out(1))
    writer.put("cities", ["Paris"])
    writer = shop.reload(writer, **release("<b_7>", "<b_3>"))
    expected = [{"id": "0", "text": "<b_7>"}, sold_out("1")[0] | {"text": "<b_3>"}]
    assert (read_all(writer, "items"), read_all(writer, "cities")) == (
        expected,
        [{"text": "Paris"}],
    )


def test_a_deleted_catalog_comes_back_with_a_reload_but_not_with_a_restart(shop):
    with closing(shop.start(items(0))) as writer:
        writer.delete("items")
    writer = shop.start(items(0))
    assert writer.list() == []
    shop.reload(writer, items(1))
    assert read_all(shop.follow(items(1)), "items") == items(1)


def test_a_reload_that_cannot_be_stored_leaves_the_folder_to_the_old_release(
    shop, patched, monkeypatch
):
    writer, write = shop.start(items(0)), Folder.write_snapshot
    writer.put("other", items(0))
    new = shop.stage(writer, items(1), more=[shop.source(items(1), name="other")])

    def fail_the_second(folder, name, *rest):
        if name == "other":
            raise StorageError("No space left")
        write(folder, name, *rest)

    before = contents(shop.folder)
    with monkeypatch.context() as disk, pytest.raises(StorageError):
        disk.setattr(Folder, "write_snapshot", fail_the_second)
        new.versions.succeed(writer.versions, pytest.fail)
    new.close()
    assert contents(shop.folder) == before
    assert writer.patch("items", sold_out(3)).version == 3


def test_an_upload_of_bare_ids_keeps_the_attributes_and_any_other_replaces_them(shop):
    writer = shop.start(items(0, stock=5))
    writer.put("items", items(1, [5, 6]))
    assert read_all(writer, "items") == items(1, [5], stock=5) + items(1, [6])
    writer.put("items", items(2, [5], price=1))
    assert read_all(writer, "items") == items(2, [5], price=1)


FILES = st.dictionaries(st.integers(0, 5), model.ATTRIBUTES, min_size=2)


@given(old=FILES, new=FILES, data=st.data())
def test_a_reload_is_a_three_way_merge_of_each_attribute(tmp_path_factory, old, new, data):
    def entries(shift, file):
        return [items(shift, [id], **attributes)[0] for id, attributes in file.items()]

    merges = st.fixed_dictionaries({}, optional={"price": st.none() | model.VALUES["price"]})
    patch = data.draw(st.dictionaries(st.sampled_from(list(old)), merges | model.ATTRIBUTES))
    with ExitStack() as stack:
        shop = Shop(tmp_path_factory.mktemp("shop"), stack)
        writer = shop.start(entries(0, old), catalog_dir=None)
        writer.patch("items", [{"id": id, "attributes": each} for id, each in patch.items()])
        found = read_all(shop.reload(writer, entries(1, new)), "items")

    filed, expected = {name for attributes in new.values() for name in attributes}, {}
    for id, theirs in new.items():
        base = old.get(id, {})
        live = base | patch.get(id, {})
        expected[id] = {
            name: live.get(name)
            if name not in filed or theirs.get(name) == base.get(name)
            else theirs.get(name)
            for name in model.VALUES
        }
    assert found == entries(1, expected)

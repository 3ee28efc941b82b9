import errno
import gc
import resource
import shutil
import signal
import sqlite3
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from hornbeam.engine.catalog.build import Builder
from hornbeam.engine.catalog.catalog import Catalog
from hornbeam.engine.catalog.storage import watcher
from hornbeam.engine.catalog.storage.encoding import TokenizerFingerprint, read_snapshot
from hornbeam.engine.catalog.storage.folder import Folder
from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.errors import InvalidRequest, LoadError, ReadOnly, StorageError
from hornbeam.engine.options import Options
from hornbeam.engine.tokenizer.vocabulary import Vocabulary
from tests.engine.catalog import model
from tests.engine.catalog.model import read_all
from tests.server import wait_for
from tests.tiny import make_tokenizer

ITEMS = [
    {"id": 1, "text": "Paris", "attributes": {"price": 2.5, "tags": ["a", "b"], "sale": True}},
    {"id": "two", "tokens": ["P", "a"], "attributes": {"colour": "röd"}},
    {"token_ids": [40, 41]},
    {"text": "New York"},
]
PATCH = [{"id": 1, "attributes": {"price": 3}}, {"id": 5, "text": "is"}], ["New York"]
PATCHED = [
    ITEMS[0] | {"attributes": ITEMS[0]["attributes"] | {"price": 3}},
    *ITEMS[1:3],
    {"id": 5, "text": "is"},
]


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer), has_encoder=False)


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(make_tokenizer())


@pytest.fixture
def start(vocabulary, tmp_path):
    with ExitStack() as stack:

        def start(read_only=False, vocabulary=vocabulary):
            return stack.enter_context(closing(model.open_folder(vocabulary, tmp_path, read_only)))

        yield start


@pytest.fixture
def stored(start, tmp_path):
    """The subfolder of a catalog with a snapshot and one patch, whose server has stopped."""
    with closing(start()) as catalogs:
        catalogs.put("items", ITEMS)
        catalogs.patch("items", *PATCH)
    return next(tmp_path.glob("items-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def execute(folder, statement):
    with closing(sqlite3.connect(folder / "log.sqlite")) as log, log:
        log.execute(statement)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def snapshot(folder):
    [path] = folder.glob("*.arrows")
    return path


def test_a_restart_builds_nothing(stored, start, monkeypatch):
    monkeypatch.delattr(Builder, "spell")
    assert read_all(start(), "items") == PATCHED


def test_a_deletion_outlives_a_restart(stored, start):
    with closing(start()) as catalogs:
        catalogs.delete("items")
    catalogs = start()
    assert catalogs.list() == []
    assert catalogs.put("items", ITEMS).version == 4


def test_format_1_stays_readable(start, tmp_path, monkeypatch):
    """The folder was written as `stored` is. Never write it again: add one for a new format."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    assert read_all(start(read_only=True), "items") == PATCHED  # perhaps by building it again

    # As if the tokenizer were still the same, so that the stored tries are used.
    kept = read_snapshot(memoryview(snapshot(next(tmp_path.glob("items-*"))).read_bytes()))
    monkeypatch.setattr(TokenizerFingerprint, "of", lambda _: kept.tokenizer)
    monkeypatch.delattr(Builder, "spell")
    catalog = start().get("items")
    for trie in catalog.tries.values():
        assert trie.entries(trie.find([[40, 41]]))[1].tolist() == [2]
    assert (catalog.version, catalog.size) == (2, 4)


def test_another_tokenizer_builds_again_once(stored, start, monkeypatch):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["Paris"] if len(tokenizer.tokenize("Paris")) > 1 else ["aris"])
    other = vocabulary_of(tokenizer)
    follower, before = start(True, other), contents(stored)
    assert contents(stored) == before
    with closing(start(vocabulary=other)) as writer:
        for catalogs in follower, writer:
            assert read_all(catalogs, "items") == PATCHED
            assert catalogs.describe("items").sample[""] == tokenizer.tokenize("Paris")
    assert tokenizer.tokenize("Paris") != make_tokenizer().tokenize("Paris")
    monkeypatch.delattr(Builder, "spell")
    assert start(vocabulary=other).describe("items").version == 2


def test_a_tokenizer_that_cannot_spell_an_entry_stops_the_start(stored, start):
    before = contents(stored)
    with pytest.raises(
        LoadError, match=r"'items' .* another tokenizer, and its entry 1 is 'Paris'"
    ):
        start(vocabulary=Vocabulary(None, 300, False))
    assert contents(stored) == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: flip(snapshot(folder), 5000), "checksum"),
        (lambda folder: snapshot(folder).write_bytes(b""), "checksum"),
        (lambda folder: snapshot(folder).unlink(), "is missing"),
        (lambda folder: (folder / "log.sqlite").unlink(), "log.sqlite"),
        (lambda folder: (folder / "log.sqlite").write_bytes(b""), "log.sqlite"),
        (lambda folder: flip(folder / "log.sqlite", 3), "not a database"),
        (lambda folder: execute(folder, "UPDATE patches SET patch = zeroblob(99)"), "checksum"),
        (lambda folder: execute(folder, "UPDATE patches SET patch = 'text'"), "checksum"),
        (lambda folder: execute(folder, "DELETE FROM patches"), "lacks some of the patches"),
        (lambda folder: execute(folder, "UPDATE head SET snapshot = '../x'"), "names the snap"),
        (lambda folder: execute(folder, "UPDATE head SET name = 'other'"), "that of 'other'"),
        (lambda folder: execute(folder, "PRAGMA user_version = 2"), "has format 2"),
    ],
)
def test_a_damaged_or_newer_catalog_stops_the_start_and_is_left(stored, start, damage, words):
    damage(stored)
    before = contents(stored)
    for read_only in False, True, False:  # A failed start holds no lock.
        with pytest.raises(LoadError, match=f"catalog 'items' cannot be read: .*{words}"):
            start(read_only)
    assert contents(stored) == before


def test_a_second_writer_is_refused_until_the_first_stops(start):
    first = start()
    with pytest.raises(LoadError, match="Another server writes"):
        start()
    first.close()
    assert start().list() == []


def test_a_follower_takes_in_every_change_and_makes_none(start, tmp_path):
    writer, follower = start(), start(read_only=True)
    writer.put("items", ITEMS)
    writer.patch("items", *PATCH)
    wait_for(lambda: [info.version for info in follower.list()] == [2])
    assert read_all(follower, "items") == PATCHED
    before = contents(tmp_path)
    for change in follower.put, follower.patch, lambda name, _: follower.delete(name):
        with pytest.raises(ReadOnly):
            change("items", ["a"])
    assert contents(tmp_path) == before
    writer.delete("items")
    follower.versions.refresh()
    assert follower.list() == [] and not list(tmp_path.rglob("*.arrows"))


def test_a_follower_serves_on_beside_a_damaged_change(stored, start):
    follower, writer = start(read_only=True), start()
    follower.close()  # Its thread stops, and it looks only when asked.
    writer.put("items", ["a"])
    writer.put("more", ["b"])
    flip(snapshot(stored), 99)
    with pytest.raises(LoadError, match="'items'"):
        follower.versions.refresh()
    assert (read_all(follower, "items"), read_all(follower, "more")) == (PATCHED, [{"text": "b"}])


@contextmanager
def files_of_at_most(size):
    """The kernel then refuses to write, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [100, 40_000])
@pytest.mark.parametrize(("change", "name"), [("put", "items"), ("put", "new"), ("patch", "items")])
def test_a_full_disk_changes_nothing(stored, start, tmp_path, room, change, name):
    catalogs, many = start(), {n: [40, 41, 42] for n in range(10, 1010)}
    with pytest.raises(StorageError, match="could not be written"), files_of_at_most(room):
        getattr(catalogs, change)(name, many)
    for each in catalogs, start(read_only=True):
        assert [info.version for info in each.list()] == [2]
        assert read_all(each, "items") == PATCHED
    assert len(list(tmp_path.rglob("*.arrows"))) == 1
    assert getattr(catalogs, change)(name, many).entries >= 1000


def test_a_failed_merge_loses_nothing(stored, start, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    catalogs = start()
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(StorageError, match="No space left"):
        catalogs.versions.merge("items")
    assert read_all(start(read_only=True), "items") == read_all(catalogs, "items") == PATCHED


def test_patches_go_on_during_a_merge(stored, start, monkeypatch):
    catalogs, merged = start(), Catalog.merged

    def patch_meanwhile(catalog):
        catalogs.patch("items", [{"id": 6, "text": "a"}, {"id": 7, "text": "b"}], [1])
        catalogs.patch("items", [{"id": 5, "text": "c"}], [6])
        return merged(catalog)

    monkeypatch.setattr(Catalog, "merged", patch_meanwhile)
    old = snapshot(stored)
    catalogs.versions.merge("items")
    expected = [*ITEMS[1:3], {"id": 5, "text": "c"}, {"id": 7, "text": "b"}]
    assert read_all(catalogs, "items") == read_all(start(read_only=True), "items") == expected
    assert snapshot(stored) != old


def test_a_long_log_is_merged_by_itself(stored, start):
    catalogs, old = start(), snapshot(stored)
    for price in range(70):
        catalogs.patch("items", [{"id": 1, "attributes": {"price": price}}])
    wait_for(lambda: not old.exists())
    assert start(read_only=True).entries("items", [1]).entries[0]["attributes"]["price"] == 69


def test_partners_lose_none_of_each_others_patches(stored, vocabulary, start, tmp_path):
    def patch(first):
        with closing(Catalogs(vocabulary, 1 << 30)) as catalogs:
            catalogs.open(Options(catalog_dir=tmp_path), "partner")
            versions = [catalogs.patch("items", {first + n: "a"}).version for n in range(10)]
            catalogs.versions.merge("items")
            with pytest.raises(LoadError, match="Another server writes"):
                Folder(tmp_path, "owner")
            return versions

    with ThreadPoolExecutor() as pool:
        versions = sorted(v for some in pool.map(patch, [100, 200, 300]) for v in some)
    assert versions == list(range(3, 33))
    assert start().describe("items").entries == len(PATCHED) + 30


def test_names_stay_in_the_folder_and_apart(start, tmp_path):
    names = ["a", "A", "a..", "日" * 128, "日" * 127, "writer.lock"]
    with closing(start()) as catalogs:
        for name in names:
            catalogs.put(name, [{"id": name, "text": "a"}])
        for name in "..", "../a", "/a", "a/b", "a\0":
            with pytest.raises(InvalidRequest, match="no catalog name"):
                catalogs.put(name, ["a"])
    assert len(list(tmp_path.glob("*.catalog"))) == len(names)
    catalogs = start()
    assert [read_all(catalogs, name)[0]["id"] for name in names] == names


def test_what_a_killed_writer_left_is_swept_away(stored, start, tmp_path):
    before = contents(tmp_path)
    (stored / "half.arrows").write_bytes(b"half")
    shutil.copytree(stored, tmp_path / "half.unfinished")
    start()
    assert contents(tmp_path) == before


@pytest.fixture
def mounted(vocabulary, tmp_path):
    """A writer and a follower of a folder that can be taken away."""
    folder = tmp_path / "mount"
    with closing(model.open_folder(vocabulary, folder)) as writer:
        writer.put("items", ITEMS)
        writer.patch("items", *PATCH)
        with closing(model.open_folder(vocabulary, folder, read_only=True)) as follower:
            yield folder, writer, follower


@pytest.mark.parametrize("leaves_a_folder", [True, False])
@pytest.mark.parametrize("put_back", [Path.rename, shutil.copytree])
def test_a_lost_mount_drops_nothing_and_takes_no_change_until_it_is_back(
    mounted, vocabulary, leaves_a_folder, put_back
):
    folder, writer, follower = mounted
    away = folder.rename(folder.with_name("away"))
    if leaves_a_folder:
        folder.mkdir()
    for change, name in (writer.put, "items"), (writer.put, "new"), (writer.patch, "items"):
        with pytest.raises(StorageError, match="mount is lost"):
            change(name, ["a"])
    with pytest.raises(StorageError):
        writer.delete("items")
    with pytest.raises((LoadError, OSError)):
        follower.versions.refresh()
    assert read_all(writer, "items") == read_all(follower, "items") == PATCHED
    if leaves_a_folder:
        with pytest.raises(LoadError, match="Another server writes"):
            model.open_folder(vocabulary, folder)
        folder.rmdir()  # Nothing has been written to it.

    put_back(away, folder)
    assert writer.patch("items", delete=[5]).version == 3
    follower.versions.refresh()
    assert read_all(follower, "items") == PATCHED[:-1]


def test_staleness_grows_only_while_something_is_amiss(mounted, monkeypatch):
    folder, *servers = mounted
    monkeypatch.setattr(watcher, "_SECONDS", 0.01)
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    wait_for(lambda: min(each.versions.watcher.stale_seconds for each in servers) > 1)
    away.replace(folder)
    wait_for(lambda: max(each.versions.watcher.stale_seconds for each in servers) < 1)


def test_a_lost_subfolder_holds_up_no_other_catalog(mounted):
    folder, writer, follower = mounted
    shutil.rmtree(next(folder.glob("items-*")))
    with pytest.raises(StorageError, match="is gone"):
        writer.put("items", ["a"])
    writer.put("more", ["b"])
    with pytest.raises(LoadError, match=r"'items' was at version 2, and .* has lost that"):
        follower.versions.refresh()
    assert (read_all(follower, "items"), read_all(follower, "more")) == (PATCHED, [{"text": "b"}])


def test_a_stray_subfolder_is_passed_over(mounted, vocabulary):
    folder, writer, follower = mounted
    (stray := folder / "a-0123456789abcdef.catalog").mkdir()
    writer.patch("items", delete=[5])
    follower.versions.refresh()
    model.open_folder(vocabulary, folder, read_only=True).close()
    (stray / "log.sqlite").write_text("no database")
    writer.patch("items", delete=[1])
    with pytest.raises(LoadError, match="catalog 'a' cannot be read"):
        follower.versions.refresh()
    assert read_all(follower, "items") == ITEMS[1:3]


@pytest.mark.parametrize("patches", [True, False])
@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: bytes(len(data))])
def test_a_snapshot_that_is_spoilt_under_its_writer_is_stored_again(stored, start, spoil, patches):
    writer, old = start(), snapshot(stored)
    with old.open("r+b") as file:
        data = spoil(old.read_bytes())
        file.write(data)
        file.truncate()
    assert read_all(writer, "items") == PATCHED
    if patches:
        writer.patch("items", delete=[5])
    wait_for(lambda: not old.exists())
    assert read_all(start(read_only=True), "items") == PATCHED[: -1 if patches else None]


def test_a_closed_store_is_freed_without_a_garbage_collection(stored, vocabulary, tmp_path):
    gc.disable()
    try:
        with closing(model.open_folder(vocabulary, tmp_path, False)) as catalogs:
            catalog = weakref.ref(catalogs.get("items"))
        assert catalog().size == len(PATCHED)
        del catalogs
        wait_for(lambda: catalog() is None)
    finally:
        gc.enable()

"""Random changes, searches and restarts, against a list of dictionaries and brute force."""

import tempfile
from collections import Counter
from itertools import count

import pytest
from hypothesis import Phase, assume, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput
from hornbeam.engine.options import Options
from hornbeam.engine.search.rank import ranking
from tests.engine.catalog import model
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
COMMA = TOKENIZER.convert_tokens_to_ids(",")
# Few tokens and few ids, so that entries begin one another, share an id, and share their tokens.
IDS = st.sampled_from([*range(8), "a", "b", "é"])
CONTENTS = st.fixed_dictionaries(
    {"token_ids": st.lists(st.sampled_from([40, 41, COMMA]), min_size=1, max_size=3)}
) | st.fixed_dictionaries({"text": st.sampled_from(["Paris", "Paris, New", "is", "the thing"])})
ENTRIES = st.builds(
    lambda id, content, attributes: {"id": id, **content, "attributes": attributes},
    *(IDS, CONTENTS, model.ATTRIBUTES),
)
MERGES = model.ATTRIBUTES | st.dictionaries(st.sampled_from(list(model.VALUES)), st.none())
PREFIXES = st.sampled_from(["", " "])


def spelled(entries, prefix):
    def tokens(entry):
        text = prefix + entry.get("text", "")
        return entry.get("token_ids") or TOKENIZER.encode(text, add_special_tokens=False)

    return [entry | {"token_ids": tokens(entry)} for entry in entries]


class LiveCatalog(RuleBasedStateMachine):
    def __init__(self, checkpoint, folder, seen):
        super().__init__()
        self.checkpoint, self.folder, self.seen = checkpoint, folder, seen
        self.versions = count(1)
        self.start()
        self.follower = model.open_folder(self.rig.vocabulary, folder, read_only=True)

    def start(self):
        self.rig = Rig(self.checkpoint, cache_tokens=256)
        self.catalogs = self.rig.catalogs
        self.catalogs.open(Options(catalog_dir=self.folder))

    def teardown(self):
        self.catalogs.close()
        self.follower.close()

    def changed(self, info, entries):
        self.entries, self.version = list(map(model.tidy, entries)), next(self.versions)
        self.names = {name for entry in self.entries for name in entry.get("attributes", ())}
        assert (info.version, info.entries) == (self.version, len(entries))
        assert set(info.attributes) == self.names

    @initialize(entries=st.lists(ENTRIES, min_size=4, max_size=12))
    def create(self, entries):
        self.changed(self.catalogs.put("items", entries), entries)

    @rule(entries=st.lists(ENTRIES, min_size=2, max_size=12))
    def put(self, entries):
        info = self.catalogs.put("items", entries)
        if not any(model.tidy(entry).get("attributes") for entry in entries):
            old = {str(entry["id"]): entry.get("attributes", {}) for entry in self.entries[::-1]}
            entries = [entry | {"attributes": old.get(str(entry["id"]), {})} for entry in entries]
        self.changed(info, entries)

    @rule(upsert=st.lists(ENTRIES, max_size=4), delete=st.sets(IDS, max_size=3), data=st.data())
    def patch(self, upsert, delete, data):
        delete -= {entry["id"] for entry in upsert}
        untouched = {e["id"] for e in self.entries} - delete - {e["id"] for e in upsert}
        for id in sorted(untouched, key=str)[: data.draw(st.integers(0, 3))]:
            upsert = [*upsert, {"id": id, "attributes": data.draw(MERGES)}]
        expected = model.patched(self.entries, upsert, delete)
        assume(expected)
        self.changed(self.catalogs.patch("items", upsert, sorted(delete, key=str)), expected)
        self.seen["patch"] += 1

    @rule(good=ENTRIES, bad=st.sampled_from([{"id": 99, "attributes": {"price": 1}}, [10**6], ""]))
    def patch_badly(self, good, bad):
        with pytest.raises(InvalidRequest, match=r"upsert\[1\]"):
            self.catalogs.patch("items", [good, bad], [self.entries[0]["id"]])

    @rule(entries=st.lists(ENTRIES, min_size=2, max_size=12), restarts=st.booleans())
    def delete_and_put(self, entries, restarts):
        self.catalogs.delete("items")
        next(self.versions)
        if restarts:
            self.restart()
        self.follower.versions.refresh()
        assert self.catalogs.list() == self.follower.list() == []
        self.create(entries)

    @rule()
    def merge(self):
        self.catalogs.versions.merge("items")

    @rule()
    def restart(self):
        self.catalogs.close()
        self.start()
        self.seen["restart"] += 1

    def draw_scope(self, data):
        """The arguments that narrow a request, and the entries that they leave."""
        filter = data.draw(st.none() | model.filters(self.names)) if self.names else None
        present = st.sampled_from([entry["id"] for entry in self.entries])
        include = data.draw(st.none() | st.none() | st.lists(present, min_size=2))
        exclude = data.draw(st.lists(present, max_size=1))
        args = {"filter": filter, "include": include, "exclude": exclude}
        args["prefix"] = data.draw(PREFIXES)
        return args, [
            entry
            for entry in spelled(self.entries, args["prefix"])
            if model.matches(filter or {}, entry.get("attributes", {}))
            and entry["id"] in (include or [entry["id"]])
            and entry["id"] not in exclude
        ]

    @rule(end=st.sampled_from(["eos", "boundary", "none"]), n=st.integers(1, 4), data=st.data())
    def rank(self, end, n, data):
        args, legal = self.draw_scope(data)
        boost = data.draw(model.boosts(self.names, st.sampled_from([*range(8), "b"])))
        penalty = data.draw(st.sampled_from([0.0, 0.0, 1.0]))
        args |= {"catalog": "items", "end": end, "n": n, "boost": boost, "length_penalty": penalty}
        if not legal:
            with pytest.raises(NoLegalOutput):
                self.rig.rank(PROMPT, **args)
            return
        result = self.rig.rank(PROMPT, **args)

        everything = spelled(self.entries, args["prefix"])
        truth, mass = true_ranking(self.checkpoint, PROMPT, everything, end, penalty, legal)
        scores, attributes = {}, {}
        for found in truth:
            tokens = found.token_ids[:-1] if end == "eos" else found.token_ids
            best = next(e for e in legal if (e["id"], e["token_ids"]) == (found.entry, tokens))
            scores[found.entry] = found.score + model.boost_of(boost, best)
            attributes[found.entry] = best.get("attributes", {}) if self.names else None
        leading = sorted(scores.values(), reverse=True)[:n]
        assert [r.score for r in result.results] == pytest.approx(leading, abs=1e-3)
        for found in result.results:
            assert found.score == pytest.approx(scores[found.entry], abs=1e-3)
            assert found.attributes == attributes[found.entry]
        assert (result.proven, result.catalog_version) == (len(leading), self.version)
        assert result.mass[0] <= mass * 1.0001 and mass <= result.mass[1] * 1.0001
        self.seen.update(filtered=bool(args["filter"]), boosted=bool(boost))

    @rule(data=st.data())
    def generate(self, data):
        args, legal = self.draw_scope(data)
        assume(legal)
        given = {name: value for name, value in args.items() if value is not None}
        catalog = processor("catalog", name="items", end="eos", **given)
        result = self.rig.generate(PROMPT, beam_width=len(legal) + 1, logits_processors=[catalog])
        expected = {}
        for entry in legal:
            expected.setdefault(tuple(entry["token_ids"]), []).append(entry)
        assert {tuple(output.token_ids[:-1]) for output in result.outputs} == set(expected)
        for output in result.outputs:
            sharing = expected[tuple(output.token_ids[:-1])]
            assert output.entries == list(dict.fromkeys(entry["id"] for entry in sharing))
            assert output.attributes == (sharing[0].get("attributes", {}) if self.names else None)
        assert result.catalog_version == self.version
        self.seen["generate"] += 1

    @invariant()
    def the_writer_and_its_follower_hold_the_entries(self):
        self.follower.versions.refresh()
        for catalogs in self.catalogs, self.follower:
            assert model.read_all(catalogs, "items", limit=5) == self.entries
            assert catalogs.describe("items").version == self.version
        own = [entry for entry in self.entries if entry["id"] in (3, "é")]
        assert self.catalogs.entries("items", ["3", "é"]).entries == own


def test_a_live_catalog_equals_a_dictionary_and_brute_force(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "_SMALL_TRIE", 0)  # Small catalogs then get the real search.
    monkeypatch.setitem(ranking._PASS_SIZE, "least_expansions", 1)
    monkeypatch.setattr("hornbeam.engine.catalog.storage.version._LEAST_PATCHES", 3)
    seen = Counter()
    # Shrinking a failure would take many minutes.
    run(
        lambda: LiveCatalog(tiny(), tempfile.mkdtemp(dir=tmp_path), seen),
        settings=settings(max_examples=25, stateful_step_count=20, phases=[Phase.generate]),
    )
    assert all(seen[what] for what in ("patch", "restart", "filtered", "boosted", "generate")), seen

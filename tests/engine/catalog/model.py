"""What a live catalog should be, as a list of dictionaries and plain Python over it."""

import operator
from types import SimpleNamespace

from hypothesis import strategies as st

from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.options import Options
from hornbeam.engine.tokenizer.vocabulary import Vocabulary

VALUES = {
    "colour": st.sampled_from(["red", "green", "", "röd"]),
    "price": st.sampled_from([0, -0.0, 1, 2.5, -3, 7]),
    "sale": st.booleans(),
    "tags": st.sampled_from(["a", "b", "c"]),
}
ATTRIBUTES = st.fixed_dictionaries(
    {}, optional=VALUES | {"tags": st.lists(VALUES["tags"], max_size=3)}
)
_ORDERS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def filters(names):
    """On some of these attributes."""

    def conditions(name):
        value = VALUES[name]
        tests = dict.fromkeys(() if name == "sale" else _ORDERS, value)
        value |= st.none()
        tests |= {"$eq": value, "$ne": value, "$exists": st.booleans()}
        tests |= dict.fromkeys(["$in", "$nin"], st.lists(value, max_size=3))
        keys = st.lists(st.sampled_from(list(tests)), min_size=1, max_size=2)
        return value | keys.flatmap(lambda ks: st.fixed_dictionaries({k: tests[k] for k in ks}))

    keys = st.lists(st.sampled_from(sorted(names)), min_size=1, max_size=2)
    plain = keys.flatmap(lambda ks: st.fixed_dictionaries({k: conditions(k) for k in ks}))

    def joined(parts):
        lists = st.lists(parts, min_size=1, max_size=2)
        return st.dictionaries(st.sampled_from(["$and", "$or"]), lists, min_size=1, max_size=1)

    return plain | joined(plain) | joined(plain | joined(plain))


def boosts(names, ids):
    by = st.sampled_from([-40, -1.5, 0.25, 3, 40])
    kinds = [st.fixed_dictionaries({"entries": st.lists(ids, max_size=3), "by": by})]
    if names:
        kinds.append(st.fixed_dictionaries({"filter": filters(names), "by": by}))
    if numeric := sorted({"price", "sale"} & set(names)):
        kinds.append(st.fixed_dictionaries({"attribute": st.sampled_from(numeric), "by": by}))
    return st.lists(st.one_of(kinds), max_size=3)


def matches(filter, attributes):
    def holds(key, test):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(matches(part, attributes) for part in test)
        value = attributes.get(key)
        values = value if isinstance(value, list) else [value]
        tests = test if isinstance(test, dict) else {"$eq": test}
        return all(_compare(values, *pair) for pair in tests.items())

    return all(holds(*pair) for pair in filter.items())


def _compare(values, name, operand):
    if name == "$exists":
        return (values != [None]) == operand
    if name in _ORDERS:
        return any(value is not None and _ORDERS[name](value, operand) for value in values)
    wanted = operand if name in ("$in", "$nin") else [operand]
    return any(value in wanted for value in values) != (name in ("$ne", "$nin"))


def boost_of(boosts, entry):
    attributes = entry.get("attributes", {})

    def times(boost):
        if "entries" in boost:
            return entry["id"] in boost["entries"]
        if "filter" in boost:
            return matches(boost["filter"], attributes)
        return attributes.get(boost["attribute"], 0)

    return sum(boost["by"] * times(boost) for boost in boosts)


def tidy(entry):
    """As it is read back: without missing attributes."""
    kept = {k: v for k, v in entry.get("attributes", {}).items() if v is not None}
    return {k: v for k, v in entry.items() if k != "attributes"} | (
        {"attributes": kept} if kept else {}
    )


def patched(entries, upsert=(), delete=()):
    """An id's new entries take the places of its old ones. Any others come last."""
    merges = {e["id"]: e["attributes"] for e in upsert if e.keys() == {"id", "attributes"}}
    new = [e for e in upsert if e["id"] not in merges]
    gone, result = {*delete, *(e["id"] for e in new)}, []
    for entry in entries:
        if entry["id"] in merges:
            result.append(entry | {"attributes": entry.get("attributes", {}) | merges[entry["id"]]})
        elif entry["id"] not in gone:
            result.append(entry)
        elif successors := [at for at, e in enumerate(new) if e["id"] == entry["id"]]:
            result.append(new.pop(successors[0]))
    return list(map(tidy, result + new))


def read_all(catalogs, name, limit=1000):
    page = catalogs.entries(name, limit=limit)
    entries = page.entries
    while page.next:
        page = catalogs.entries(name, limit=limit, cursor=page.next)
        entries += page.entries
    return entries


def of_release(sources, model="model", vocabulary=None):
    """The catalogs of a release that has no real model. They are not open yet."""
    release = SimpleNamespace(model_digest=model, sources=sources, check_unchanged=lambda: None)
    return Catalogs(vocabulary or Vocabulary(None, 99, False), 1 << 30, release=release)


def open_release(sources, model="model", vocabulary=None, **options):
    catalogs = of_release(sources, model, vocabulary)
    catalogs.open(Options(**options))
    return catalogs


def open_folder(vocabulary, folder, read_only=False):
    catalogs = Catalogs(vocabulary, 1 << 30)
    catalogs.open(Options(catalog_dir=folder, catalog_dir_read_only=read_only))
    return catalogs

"""A recommender folder under each command, against its plain forward pass."""

import json
import logging
import math
import re
from statistics import fmean, stdev
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from hornbeam.app.batch_files import AnswerFile
from hornbeam.app.defaults import Defaults
from hornbeam.app.request_files import RequestFile
from hornbeam.app.table_writer import write_table
from tests.app.commands import ENGINE, hornbeam
from tests.app.packing.layouts import CODES, COUNT, save

_random = np.random.default_rng(0)
BOUGHT = {
    str(customer): _random.choice(COUNT, _random.integers(2, 7), False).tolist()
    for customer in range(30)
}
ROWS = pd.DataFrame(
    [
        (int(user), item, 86400 * day)
        for user, items in BOUGHT.items()
        for day, item in enumerate(items, 8)
    ],
    columns=["user", "item", "time"],
)
SHUFFLED = ROWS.sample(frac=1, random_state=0)
DATES = pd.to_datetime(SHUFFLED["time"], unit="s")
FILES = {
    "mapping.json": lambda path: path.write_text("\ufeff" + json.dumps(BOUGHT, indent=1)),
    "in_order.tsv": lambda path: ROWS.drop(columns="time").to_csv(path, sep="\t", index=False),
    "shuffled.parquet": lambda path: SHUFFLED.assign(time=DATES, text="Fine").to_parquet(path),
    "shuffled.csv": lambda path: SHUFFLED.to_csv(path, index=False),
    "export.csv": lambda path: path.write_text(
        "Orders\n\n"
        + SHUFFLED.assign(time=DATES.dt.strftime("%d.%m.%Y")).to_csv(
            sep=";",
            index=False,
            header=["Customer ID", "movieId", "Ordered on"],
            lineterminator="\r\n",
        )
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save("GRID", tmp_path_factory.mktemp("grid"))


@pytest.fixture(scope="module")
def folders(saved):
    """By how many items they keep."""
    folders = {items: saved.checkpoint.with_name(f"keeps-{items}") for items in (1, 3)}
    for items, folder in folders.items():
        assert (
            hornbeam(
                "pack", saved.checkpoint, folder, *saved.flags, "--history-items", items
            ).status
            == 0
        )
    return folders


@pytest.fixture
def interactions(tmp_path):
    def write(name="mapping.json"):
        FILES[name](tmp_path / name)
        return tmp_path / name

    return write


def best(saved, history, items=3, without=()):
    scores = saved.ranking(history[-items:])
    return sorted(set(scores) - set(without), key=scores.get, reverse=True)


def test_a_service_takes_histories_and_filters_by_its_stock(
    saved, folders, start, tmp_path, caplog
):
    rows = "".join(f"{item},{item % 2 == 0}\n" for item in range(COUNT + 3))
    (stock := tmp_path / "stock.csv").write_text("id,in_stock\n" + rows)
    settings = {
        "model": str(folders[3]),
        "attributes": [f"items={stock}"],
        "catalog_dir": str(tmp_path / "kept"),
    }
    with caplog.at_level(logging.WARNING):
        service, http = start(**settings)
    assert "3 rows of" in caplog.text

    def ask(http):
        body = {"history": [*history, 99], "filter": {"in_stock": True}, "n": 5}
        response = http.post(
            "/rank", json=body | {"skip_unknown": True, "exclude_history": True}
        ).json()
        assert response["unknown"] == [99]
        return [result["entry"] for result in response["results"]]

    history = [2, 4, 6, 9, 11]
    expected = best(saved, history, without=[*history, *range(1, COUNT, 2)])
    assert ask(http) == expected[:5]
    beams = http.post("/generate", json={"history": history, "beam_width": COUNT, "n": 3}).json()
    assert [output["entry"] for output in beams["outputs"]] == best(saved, history)[:3]
    assert "unknown" not in beams

    upsert = [{"id": id, "attributes": {"in_stock": False}} for id in (expected[0], "gone")]
    assert http.patch("/catalogs/items", json={"upsert": upsert}).status_code == 400
    patched = http.patch("/catalogs/items", json={"upsert": upsert, "skip_unknown": True}).json()
    assert (patched["skipped"], patched["skipped_sample"]) == (1, ["gone"])
    assert ask(http) == expected[1:6]
    service.close()
    assert ask(start(**settings)[1]) == expected[1:6]


@pytest.mark.parametrize("route", ["/rank", "/generate"])
def test_a_bad_history_gets_400(route, folders, start):
    _, http = start(model=str(folders[3]))
    for body, field in (
        ({"history": [99]}, "history"),
        ({"history": "17"}, "history"),
        ({"history": [1.5]}, "history"),
        ({"history": [1], "prompt": [1]}, "prompt"),
        ({"history": [1], "continue_final_message": True}, "continue_final_message"),
        ({"prompt": [1], "exclude_history": True}, "exclude_history"),
    ):
        response = http.post(route, json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_the_rank_command_takes_a_history(saved, folders):
    done = hornbeam("rank", folders[3], "--history", "[5, 7]", "--json", *ENGINE)
    assert [result["entry"] for result in json.loads(done.out)["results"]] == best(saved, [5, 7])[
        :10
    ]


@pytest.mark.parametrize("name", FILES)
def test_a_batch_has_a_row_for_each_customer_and_place(
    name, saved, folders, interactions, tmp_path
):
    flags = "--n", 4, "--exclude-history", *ENGINE
    done = hornbeam("batch", folders[3], interactions(name), tmp_path / "top.parquet", *flags)
    assert "30 answered, 0 failed" in done.err
    table = pd.read_parquet(tmp_path / "top.parquet")
    found = {str(id): rows["entry"].astype(int).tolist() for id, rows in table.groupby("id")}
    assert found == {user: best(saved, items, without=items)[:4] for user, items in BOUGHT.items()}
    assert table["rank"].tolist() == [1, 2, 3, 4] * 30
    assert (table["entry"].dtype == np.int64) == name.endswith((".json", ".parquet"))


def test_lists_that_are_not_proven_are_counted(folders, interactions, tmp_path):
    flags = "--max-rows", 3, *ENGINE
    done = hornbeam("batch", folders[3], interactions(), tmp_path / "top.jsonl", *flags)
    assert "Not wholly proven: 30 lists" in done.err
    assert "--max-rows" in hornbeam("eval", folders[3], interactions(), *flags).out


def test_an_interrupted_batch_answers_only_the_rest(folders, interactions, tmp_path):
    command, add, added = ["batch", folders[3], interactions()], AnswerFile.add, []

    def add_or_stop(file, index, *rest):
        if len(added) == stop:
            raise OSError(28, "No space left on device")
        added.append(index)
        add(file, index, *rest)

    with patch.object(AnswerFile, "add", add_or_stop):
        for stop in 7, 19, None:  # noqa: B007
            done = hornbeam(*command, tmp_path / "top.parquet", "--resume", *ENGINE)
    assert "30 answered" in done.err
    assert sorted(added) == list(range(30))
    hornbeam(*command, tmp_path / "whole.parquet", *ENGINE)
    resumed, whole = (pd.read_parquet(tmp_path / name) for name in ("top.parquet", "whole.parquet"))
    pd.testing.assert_frame_equal(resumed, whole, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "flags", "words"),
    [
        ("a.csv", "user,item,time\n1,2,3\n1,,4\n", [], "line 3: the column 'item' is empty"),
        ("a.csv", "user,item,time\n1,2,3\n1,3,\n", [], "line 3: the column 'time' is empty"),
        ("a.csv", "user,item,time\n1,2,01/02/2024\n", [], "'01/02/2024' .* cannot be put in order"),
        ("a.csv", "user,item,purchase_time,releaseDate\n1,2,3,4\n", [], "could each be the time"),
        ("a.csv", "who,what\n1,2\n", [], "need the columns user and item"),
        ("a.json", '{"a": [1], "b": 2}', [], "key 'b': 2 is no list"),
        ("a.json", '{"a": [1], "a": [2]}', [], "more than once"),
        ("a.json", '{"a": [1]}', ["--chat"], "Leave out --template and --chat"),
        ("a.json", '{"a": [99]}', [], "customer 'a': history has 99"),
    ],
)
def test_bad_interactions_are_refused_with_the_cause(
    name, content, flags, words, folders, tmp_path
):
    (tmp_path / name).write_text(content)
    done = hornbeam("batch", folders[3], tmp_path / name, tmp_path / "top.csv", *flags, *ENGINE)
    assert done.status == 1
    assert re.search(words, done.err)


def test_eval_holds_out_the_last_item_and_pairs_two_models(saved, folders, interactions, tmp_path):
    flags = (
        "--k",
        5,
        "--k",
        20,
        "--against",
        folders[1],
        "--out",
        tmp_path / "cases.parquet",
        "--widths",
        COUNT,
    )
    report = json.loads(hornbeam("eval", folders[3], interactions(), *flags, "--json", *ENGINE).out)
    ranks = {
        items: [1 + best(saved, history, items).index(last) for *history, last in BOUGHT.values()]
        for items in folders
    }
    assert [(s["k"], s["width"]) for s in report["searches"]] == [
        (5, None),
        (5, COUNT),
        (20, None),
        (20, COUNT),
    ]
    for search in report["searches"]:
        assert search["recall"] == pytest.approx(fmean(rank <= search["k"] for rank in ranks[3]))
        assert search["agreement"] == 1
    for k, against in zip([5, 20], report["against"], strict=True):
        new, old = ([(rank <= k) / math.log2(rank + 1) for rank in ranks[n]] for n in (3, 1))
        gains = np.subtract(new, old).tolist()
        mean, margin = fmean(gains), 1.96 * stdev(gains) / math.sqrt(30)
        assert against["search"]["ndcg"] == pytest.approx(fmean(old))
        assert against["ndcg"]["interval"] == pytest.approx(
            [mean - margin, mean + margin], abs=1e-5
        )
        assert mean != 0

    cases = pd.read_parquet(tmp_path / "cases.parquet")
    for search, items in ("exact", 3), (str(folders[1]), 1):
        rows = cases[cases["search"] == search]
        assert rows["id"].tolist() == list(BOUGHT)
        assert rows["rank"].fillna(21).tolist() == [min(rank, 21) for rank in ranks[items]]
        assert [found[0] for found in rows["expected"]] == [items[-1] for items in BOUGHT.values()]


def test_cases_that_the_other_model_refuses_are_not_paired(saved, folders, interactions, tmp_path):
    np.save(tmp_path / "fewer.npy", CODES[:-3])
    hornbeam("pack", saved.checkpoint, tmp_path / "older", "--ids", tmp_path / "fewer.npy")
    done = hornbeam(
        "eval", folders[3], interactions(), "--against", tmp_path / "older", "--json", *ENGINE
    )
    [against] = json.loads(done.out)["against"]
    assert against["cases"] == sum(max(items[:-1]) < COUNT - 3 for items in BOUGHT.values()) < 30


@pytest.mark.parametrize(
    ("content", "recommends", "expected"),
    [
        (
            "role,topic,text\na,b,c\nuser,product,d\n",
            False,
            [{"prompt": "c", "id": 2}, {"prompt": "d", "id": 3}],
        ),
        ("text,history\na,b\n", False, [{"prompt": "a", "id": 2}]),
        ('user,text,history\nann,a,"[1, 2]"\n', True, [{"id": "ann", "history": ["1", "2"]}]),
        (
            f"user,item,ts,watch_time\nu,a,{2**60 + 1},1\nu,b,{2**60},2\n",
            False,
            [{"id": "u", "history": ["b", "a"]}],
        ),
    ],
)
def test_a_tables_columns_say_what_its_rows_are(content, recommends, expected, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    lines = RequestFile(tmp_path / "a.csv", Defaults({}, None, False, recommends), own="id")
    assert [json.loads(line.text) for line in lines] == expected


def test_a_baseline_beside_a_history_is_histories(saved, folders):
    flags = "--history", "[5]", "--baseline", '[[1, 2], ["3"]]', "--n", COUNT, "--json", *ENGINE
    results = json.loads(hornbeam("rank", folders[3], *flags).out)["results"]
    own, one, other = map(saved.ranking, ([5], [1, 2], [3]))
    expected = {item: own[item] - (one[item] + other[item]) / 2 for item in own}
    assert {r["entry"]: r["score"] for r in results} == pytest.approx(expected, abs=1e-4)


def test_eval_counts_the_customers_who_have_nothing_to_hold_out(folders, tmp_path):
    (tmp_path / "a.json").write_text('{"a": [1, 2], "b": [3], "c": []}')
    done = hornbeam(
        "eval", folders[3], tmp_path / "a.json", "--k", "1,2", "--against", folders[1], *ENGINE
    )
    assert "left out 2 customers" in done.err
    assert all(words in done.out for words in ("1 case.", "recall@1 ", "recall@2 ", "MODEL's gain"))


def test_a_missing_model_to_compare_with_stops_eval_before_the_first_runs(
    folders, interactions, tmp_path
):
    with patch("hornbeam.app.evaluation.command.load_in_terminal") as load:
        done = hornbeam("eval", folders[3], interactions(), "--against", tmp_path)
    assert "no config.json" in done.err
    assert not load.called


def test_a_later_row_may_bring_a_new_column_or_type(tmp_path):
    rows = [
        {"id": 1, "a": {}},
        {"id": 2, "a": {"x": 1}},
        {"id": "c", "a": {"x": 0.5, "y": "b"}, "b": [1]},
    ]
    with patch("hornbeam.app.table_writer._CHUNK", 1):
        write_table(lambda: rows, ["line"], tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {
        "line": [None] * 3,
        "id": ["1", "2", "c"],
        "a": [None, {"x": 1, "y": None}, {"x": 0.5, "y": "b"}],
        "b": [None, None, [1]],
    }

"""The further columns of DataFrames and Arrow tables."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hornbeam.engine.errors import InvalidRequest
from tests.engine.catalog.model import read_all

COLUMNS = {
    "id": [7, 8],
    "text": ["Paris", "is"],
    "count": [3, None],
    "price": np.array([19.99, np.nan], np.float32),
    "cost": [Decimal("0.10"), Decimal("2.00")],
    "sale": [None, True],
    "tags": [["a", "b"], None],
    "since": [date(2020, 1, 2), None],
    "seller": [2**60 + 1, 5],
    "embedding": [[0.5], [1.5]],
    "nothing": [None, None],
    "attributes": [{"shelf": "top"}, {"shelf": None}],
}
FIRST = {"count": 3, "price": 19.99, "cost": 0.1, "tags": ["a", "b"], "since": "2020-01-02"}
ENTRIES = [
    {"id": 7, "text": "Paris", "attributes": FIRST | {"seller": str(2**60 + 1), "shelf": "top"}},
    {"id": 8, "text": "is", "attributes": {"cost": 2, "sale": True, "seller": "5"}},
]


@pytest.fixture
def catalogs(rig):
    return rig(cache_tokens=16).catalogs


@pytest.mark.parametrize(
    "table",
    [
        pa.table(COLUMNS),
        pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).set_index("id").astype({"count": "Int64", "text": "category"}),
    ],
)
def test_columns_become_attributes(catalogs, table, caplog):
    catalogs.put("items", table)
    assert read_all(catalogs, "items") == ENTRIES
    assert "'embedding' was not read" in caplog.text


def test_a_table_of_ids_and_attributes_is_merged_in(catalogs):
    catalogs.put("items", pd.DataFrame({"id": [7, 8], "text": ["a", "b"], "kind": ["x", "y"]}))
    catalogs.patch("items", pd.DataFrame({"id": [8], "kind": pd.Categorical(["z"]), "stock": [4]}))
    found = [entry["attributes"] for entry in read_all(catalogs, "items")]
    assert found == [{"kind": "x"}, {"kind": "z", "stock": 4}]


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ([1, "one"], r"entries\[1\] has a string as its attribute 'a'"),
        ([1.5, True], r"entries\[1\] has a boolean"),
        ([["x"], ["y", None]], r"entries\[1\] has a null in its attribute 'a'"),
        ([1.0, np.inf], r"entries\[1\] has a number beyond"),
    ],
)
def test_a_column_that_is_no_attribute_is_refused_by_row(catalogs, column, words):
    with pytest.raises(InvalidRequest, match=words):
        catalogs.put("items", pd.DataFrame({"id": [7, 8], "text": ["a", "b"], "a": column}))


def test_ids_that_pandas_made_floats_name_the_same_entries(catalogs):
    catalogs.put("items", pd.DataFrame({"item_id": [1.0, 2.0, 3.0], "text": ["a", "b", "c"]}))
    catalogs.patch("items", [{"id": 2.0, "text": "x"}], delete=np.array([1.0]))
    assert read_all(catalogs, "items") == [{"id": 2, "text": "x"}, {"id": 3, "text": "c"}]
    with pytest.raises(InvalidRequest, match=r"entries\[1\] has no id"):
        catalogs.put("items", pd.DataFrame({"id": [1, None], "text": ["a", "b"]}))


def test_a_patch_takes_no_attribute_for_its_ids(catalogs):
    columns = {"text": ["a", "b"], "brand_id": pd.Categorical([2, 2]), "tag_id": [["x"], ["y"]]}
    catalogs.put("items", pd.DataFrame({"sku": [1, 2], **columns}))
    catalogs.patch("items", pd.DataFrame({"text": ["c"], "brand_id": [2]}))
    assert [entry["text"] for entry in read_all(catalogs, "items")] == ["a", "b", "c"]

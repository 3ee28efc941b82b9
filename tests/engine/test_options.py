import pytest

from hornbeam.engine import Options
from hornbeam.engine.errors import LoadError


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"speculate": "draft"}, ["--speculate", "--draft-model"]),
        ({"draft_model": "small"}, ["--speculate", "--draft-model"]),
        ({"speculate": "lookup", "draft_model": "small"}, ["--speculate", "--draft-model"]),
        ({"speculate": "lookup", "draft_tokens": 0}, ["--speculate", "--draft-tokens"]),
        ({"quantize": "int8", "enable_model_kernels": False}, ["--quantize", "model-kernels"]),
        ({"threads": 0}, ["--threads"]),
        ({"cache_tokens": 0}, ["--cache-tokens"]),
        ({"draft_tokens": -1}, ["--draft-tokens"]),
    ],
)
def test_flags_that_are_out_of_range_or_contradict_each_other_are_refused_by_name(options, flags):
    with pytest.raises(LoadError) as refusal:
        Options(**options)
    assert all(flag in refusal.value.message for flag in flags)

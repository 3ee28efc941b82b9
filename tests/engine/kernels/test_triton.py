"""Each Triton kernel against its reference: compiled on a GPU, else in Triton's interpreter."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton runs on Linux only")

from hornbeam.engine.cache.slots import Slots
from hornbeam.engine.kernels import reference
from hornbeam.engine.kernels.cuda.layers import TritonKernels
from hornbeam.engine.kernels.cuda.select import _plan, select
from hornbeam.engine.kernels.interface import (
    AttentionMetadata,
    Norm,
    Normalize,
    Rotary,
    Scoring,
    SelectionTable,
    Support,
    Weights,
    decode_keys,
)
from hornbeam.engine.kernels.transfer import download, upload
from hornbeam.engine.model.encoder_decoder import all_visible
from hornbeam.engine.model.spans import Span, batch_of

# The interpreter computes with NumPy, which warns of every infinity.
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CAPACITY = 2000
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The interpreter has no bfloat16 arithmetic.
DTYPES = list(TOLERANCE)[: 3 if DEVICE.type == "cuda" else 2]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def both(dtype=torch.float32, multiprocessors=2):
    return TritonKernels(dtype, multiprocessors), reference.ReferenceKernels(dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def scattered_slots():
    slots = Slots(CAPACITY)
    slots.free(np.random.default_rng(0).permutation(slots.allocate(CAPACITY)))
    return slots


def chunk(slots, done, size):
    return Span(slots.allocate(done + size), np.zeros(size, np.int32))


def beams(slots, prompt, width, depth, drafts=()):
    """`drafts` are the rows that each follows: a beam's, or an earlier draft's."""
    trunk, branches = slots.allocate(prompt), [np.empty(0, np.int32)]
    for _ in range(depth):
        # The first and last beams never meet, so the branches stay private.
        parents = (np.linspace(0, 1, width) ** 2 * (len(branches) - 1)).astype(int)
        branches = [np.append(branches[parent], slots.allocate(1)) for parent in parents]
    for parent in drafts:
        branches.append(np.append(branches[parent], slots.allocate(1)))
    return Span(trunk, tips=np.zeros(len(branches), np.int32), branches=branches)


def mixed_metadata():
    slots, drafts = scattered_slots(), [0, 1, 2, 2, 4]
    spans = [
        beams(slots, 0, 1, 1),  # nothing is shared
        chunk(slots, 70, 35),
        beams(slots, 67, 5, 3),
        beams(slots, 5, 2, 40),  # several blocks of private slots
        beams(slots, 9, 2, 1, drafts),
    ]
    return batch_of(spans).metadata


def assert_attends(host, scoring, shape=(2, 1, 16), dtype=torch.float32, multiprocessors=2):
    heads, kv_heads, dim = shape
    cache = draw(2, kv_heads, CAPACITY, dim, dtype=dtype)
    unwritten = np.setdiff1d(np.arange(CAPACITY), np.r_[host.shared, host.private])
    cache[:, :, unwritten] = torch.nan
    query = draw(len(host.visible), heads + 2, dim, dtype=dtype)[:, :heads]
    metadata = AttentionMetadata(*upload(astuple(host), DEVICE))
    fast, plain = both(dtype, multiprocessors)
    # With no host arrays to read, nothing of this batch can be baked into a graph.
    attend = fast.attention(None, metadata)
    assert_close(
        attend(query, cache, scoring), plain.attention(host, metadata)(query, cache, scoring)
    )
    return attend


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_mixes_chunks_beams_and_drafts_in_one_launch(dtype):
    assert_attends(mixed_metadata(), Scoring(0.25), (4, 2, 16), dtype)


@pytest.mark.parametrize("shape", [(1, 1, 8), (7, 1, 24), (20, 1, 5), (2, 2, 256)], ids=str)
def test_attention_takes_any_group_and_head_size(shape):
    slots = scattered_slots()
    metadata = batch_of([chunk(slots, 20, 11), beams(slots, 18, 3, 2)]).metadata
    assert_attends(metadata, Scoring(shape[2] ** -0.5), shape)


@pytest.mark.parametrize("window", [1, 4, 37])
def test_a_window_spans_the_shared_and_private_parts(window):
    assert_attends(mixed_metadata(), Scoring(0.25, window=window))


def test_attention_caps_scores_then_adds_the_position_bias():
    assert_attends(mixed_metadata(), Scoring(1.0, softcap=3.0, bias=draw(2, 13)))


def test_an_encoder_sees_keys_ahead_of_the_query():
    metadata = all_visible(
        np.int32([0, 7, 10]), np.r_[0:7, 100:170].astype(np.int32), np.int32([0, 7, 77])
    )
    assert_attends(metadata, Scoring(0.25, bias=draw(2, 9)))


@pytest.mark.parametrize("window", [0, 2, 300])
def test_a_long_trunk_is_split_between_idle_programs(window):
    slots = scattered_slots()
    metadata = batch_of(
        [beams(slots, 700, 3, 3), chunk(slots, 0, 3), chunk(slots, 520, 2)]
    ).metadata
    attend = assert_attends(metadata, Scoring(0.25, window=window), multiprocessors=8)
    assert [int(plan.splits) for plan in attend._plans.values()] == [3]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotates", "norms"),
    [(4, 2, 16, True, True), (9, 3, 24, True, False), (2, 2, 7, False, False), (0, 3, 8, 0, 0)],
)
def test_keys_are_normed_rotated_and_stored(heads, kv_heads, dim, rotates, norms, dtype):
    head_norms = [Norm(draw(dim, dtype=dtype), eps) for eps in (1e-6, 0.5) if norms]
    rotary = Rotary(draw(50, dim).sin(), *head_norms) if rotates else None
    qkv = draw(3, heads + 2 * kv_heads, dim, dtype=dtype)
    positions, slots = upload([np.int32([49, 0, 7]), np.int32([4, 10, 0])], DEVICE)
    caches = [cache := draw(2, kv_heads, 11, dim, dtype=dtype), cache.clone()]
    queries = [
        kernels.rotate_and_store(qkv.clone(), positions, slots, cache, rotary)
        for kernels, cache in zip(both(dtype), caches, strict=True)
    ]
    assert_close(*queries)
    assert_close(*caches)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "swiglu"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_projections_norm_activate_and_add_in_place(tokens, activation, dtype):
    x, norm = draw(tokens, 37, dtype=dtype), Norm(draw(37, dtype=dtype), 0.1)
    plain = Weights(draw(2100, 37, dtype=dtype) / 9, activation=activation)
    for weights in (plain, replace(plain, bias=draw(2100, dtype=dtype), norm=norm)):
        fast, slow = (kernels.projection(weights) for kernels in both(dtype))
        assert_close(fast(x), slow(x))
        residual = torch.randn_like(slow(x))
        expected = slow(x, residual.clone())
        assert fast(x, residual) is residual
        assert_close(residual, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_logits_are_not_rounded_to_the_weights_dtype(dtype):
    x, weights = draw(3, 40, dtype=dtype), Weights(draw(51, 40, dtype=dtype), draw(51, dtype=dtype))
    logits = torch.empty(3, 51, device=DEVICE)
    both(dtype)[0].projection(weights).head(x, logits)
    assert_close(logits, (x.double() @ weights.weight.double().T + weights.bias).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_sparse_head_computes_the_listed_columns_alone(dtype):
    x, weights = (
        draw(35, 70, dtype=dtype),
        Weights(draw(99, 70, dtype=dtype), draw(99, dtype=dtype)),
    )
    logits, columns = torch.full((35, 99), torch.nan, device=DEVICE), np.arange(0, 99, 2)
    both(dtype)[0].projection(weights).head(x, logits, columns)
    expected = (x.double() @ weights.weight.double().T + weights.bias).float()
    assert_close(logits[:, ::2], expected[:, ::2])
    assert logits[:, 1::2].isnan().all()


def table_of(logits, groups, legal=None, normalize=Normalize.ALL):
    """`groups` are (rows, count). The first rows have the masks in `legal` [masks, vocab]."""
    heights, counts = np.array(groups).T
    size, random = heights.sum(), np.random.default_rng(0)
    legal = np.ones((0, logits.shape[1]), bool) if legal is None else legal
    padded = np.pad(legal, [(0, 0), (0, -legal.shape[1] % 32)], constant_values=True)
    return SelectionTable(
        rows=np.arange(size)[::-1],
        sums=-random.random(size, np.float32),
        normalize=np.resize(normalize, size),
        mask_rows=np.where(np.arange(size) < len(legal), np.arange(size), -1),
        masks=np.packbits(padded, axis=1, bitorder="little").view(np.uint32),
        list_starts=np.full(size, -1),
        list_stops=np.full(size, -1),
        lists=np.empty(0, np.int32),
        group_bounds=np.r_[0, heights.cumsum()],
        counts=counts,
    )


def assert_selects(logits, table):
    """Returns how many of the candidates are possible."""
    fast, plain = select(logits, table), reference.select(logits, table)
    finite = plain.totals.isfinite()
    assert_close(fast.totals[finite], plain.totals[finite])
    keys = download([fast.keys, plain.keys])
    (sums, indices), (right_sums, right_indices) = map(decode_keys, keys)
    np.testing.assert_allclose(sums, right_sums, atol=1e-5)
    possible = right_sums > -np.inf
    np.testing.assert_array_equal(indices[possible], right_indices[possible])
    return possible.sum()


@pytest.mark.parametrize("vocab", [33, 128, 4099])
def test_selection_serves_groups_of_every_size_at_once(vocab):
    groups = [(1, 1), (9, 18), (2, 5), (1, 40), (3, 4), (1, 1)]
    legal = np.random.default_rng(1).random((12, vocab)) < 0.3
    logits = draw(17, vocab) * 4
    assert assert_selects(logits, table_of(logits, groups, legal, list(Normalize))) > 55


def test_lists_of_legal_tokens_mix_with_masks():
    logits, legal = draw(6, 300) * 4, np.random.default_rng(1).random((2, 300)) < 0.3
    table = replace(
        table_of(logits, [(2, 400), (4, 12)], legal, list(Normalize)),
        list_starts=np.array([-1, -1, 0, 2, 2, 5]),
        list_stops=np.array([-1, -1, 3, 5, 5, 5]),
        lists=np.array([299, 31, 0, 63, 32], np.int32),
    )
    assert assert_selects(logits, table) == legal.sum() + 9


def test_a_row_with_a_support_reads_no_other_logits():
    logits, legal = draw(5, 3000) * 4, np.zeros((2, 3000), bool)
    legal[:, 100:140] = True
    tokens = np.random.default_rng(2).permutation(np.arange(100, 2200, dtype=np.int32))
    table = replace(
        table_of(logits, [(2, 50), (3, 9)], legal),
        list_starts=np.array([-1, -1, 0, 0, 3]),
        list_stops=np.array([-1, -1, 3, 3, 5]),
        lists=tokens[:5],
        support=Support(np.array([0, -1, 0, -1, 2]), np.array([2100, -1, 2100, -1, 7]), tokens),
    )
    expected = logits[table.rows.tolist()].logsumexp(1)
    for row, run in (0, tokens), (2, tokens), (4, tokens[2:7]):
        own = logits[table.rows[row]]
        expected[row] = own[run.tolist()].logsumexp(0)
        own[np.setdiff1d(np.arange(3000), run).tolist()] = torch.nan
    assert_close(select(logits, table).totals, expected)
    assert assert_selects(logits, table) == 50 + 8


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("spread", [0, 4], ids=["tied", "apart"])
def test_a_group_of_many_keys_is_cut_into_slices(listed, spread, monkeypatch):
    monkeypatch.setattr("hornbeam.engine.kernels.cuda.select._SLICE", 7)
    logits = draw(9, 700) * spread
    table = table_of(logits, [(7, 5), (2, 40)], normalize=Normalize.NOTHING)
    table = replace(table, sums=np.zeros(9, np.float32))
    if listed:
        tokens, starts = np.random.default_rng(0).permutation(700), np.arange(9) * 11
        table = replace(
            table, list_starts=starts, list_stops=starts + 11, lists=tokens.astype(np.int32)
        )
    assert assert_selects(logits, table) == (27 if listed else 45)


def test_selection_takes_memory_by_its_logits_however_many_candidates_are_wanted():
    table = table_of(draw(3, 4096), [(3, 1_000_000)])
    scratch = _plan(table, np.array([0, 3 * 32]), np.array([0]))[-1].stop
    assert scratch < 2.1 * 3 * 4096  # keys: every token's, opened and then kept


def test_selection_covers_a_vocabulary_of_many_programs():
    logits = draw(2, 70_001)
    logits[0, -1] = logits[1, 65_536] = 9
    assert_selects(logits, table_of(logits, [(2, 6)]))


def test_ties_go_to_the_earlier_row_then_the_lower_token():
    logits = torch.zeros(3, 700, device=DEVICE)
    logits[:, 5::100] = 1
    table = replace(table_of(logits, [(3, 10)]), sums=np.zeros(3, np.float32))
    _, indices = decode_keys(*download([select(logits, table).keys]))
    assert indices.tolist() == [5, 105, 205, 305, 405, 505, 605, 705, 805, 905]


def test_the_best_candidates_may_all_lie_in_one_block():
    logits = draw(4, 600)
    logits[2, 130:150] += 20
    assert_selects(logits, table_of(logits, [(4, 16)], normalize=Normalize.NOTHING))


@pytest.mark.parametrize("normalize", list(Normalize))
def test_a_group_with_too_few_legal_tokens_ends_in_impossible_candidates(normalize):
    legal = np.zeros((3, 300), bool)
    legal[0, [31, 32, 299]] = True
    logits = draw(4, 300)
    logits[0] = -torch.inf  # the last group's row, which has no mask
    assert (
        assert_selects(logits, table_of(logits, [(2, 8), (1, 2), (1, 400)], legal, normalize)) == 3
    )


def test_masked_logits_may_hold_anything():
    legal = np.random.default_rng(0).random((1, 300)) < 0.1
    logits = draw(1, 300)
    logits[0, np.flatnonzero(~legal)] = torch.nan
    logits[0, np.flatnonzero(~legal)[::2]] = torch.inf
    assert assert_selects(logits, table_of(logits, [(1, 9)], legal, Normalize.LEGAL)) == 9


def test_a_nan_is_never_chosen_and_hides_no_neighbour():
    logits = draw(2, 300)
    logits[:, 7], logits[:, 8], logits[:, 200] = torch.nan, 50, torch.inf
    table = table_of(logits, [(1, 2), (1, 2)], normalize=[Normalize.NOTHING, Normalize.ALL])
    assert assert_selects(logits, table) == 2

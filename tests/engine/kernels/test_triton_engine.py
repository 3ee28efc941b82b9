"""The engine as it runs on a GPU, from the load-time checks on, in Triton's interpreter."""

import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton", reason="Triton runs on Linux only")

from triton.runtime.interpreter import InterpretedFunction

from hornbeam.engine import Engine, Options
from hornbeam.engine.errors import LoadError
from hornbeam.engine.kernels import devices
from hornbeam.engine.kernels.cuda import attention, layers, select
from hornbeam.engine.model import graphs
from hornbeam.engine.model.loading import load_model
from tests.engine.model import modules
from tests.engine.oracles import assert_ranked_as, transformers_beams
from tests.engine.rig import Rig
from tests.engine.search.rank.brute_force import capped, true_ranking

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OPTIONS = {"device": DEVICE.type, "dtype": "float32", "cache_tokens": 256}
OPTIONS |= {"max_batch_tokens": 16, "max_beam_width": 16}
PROMPT = [5, 260, 31, 300, 77, 9]


class Recording(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: the same operations on the same memory, and no Python."""

    def __init__(self, run):
        super().__init__()
        self.steps = []

        def launch(kernel, *args, run=InterpretedFunction.run, **options):
            self.steps.append(partial(run, kernel, *args, **options))

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(InterpretedFunction, "run", launch)
            self.output = run()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert isinstance(result, torch.Tensor), f"{operation} would wait for the device"
        if not operation.is_view:
            self.steps.append(lambda: result.copy_(operation(*args, **kwargs or {})))
        return result

    def __call__(self):
        for step in self.steps:
            step()
        return self.output


@pytest.fixture(scope="module", autouse=True)
def as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "multiprocessors", lambda device: 2)
        patch.setattr("tests.engine.rig._model", load_model)
        if DEVICE.type == "cpu":
            patch.setattr(graphs, "_recorder", lambda device: Recording)
        yield


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3", num_key_value_heads=1)


@pytest.mark.parametrize("architecture", ["qwen3", "t5"])
def test_a_whole_beam_search_equals_transformers(tiny, folder, architecture):
    if architecture == "t5":
        folder = tiny("t5", num_layers=1, num_heads=1)
    engine = Rig(folder, **OPTIONS)
    assert isinstance(engine.core.model.runner, graphs.Graphed)
    outputs = engine.generate(PROMPT, beam_width=4, max_tokens=4).outputs
    expected = transformers_beams(folder, PROMPT, 4, 4)
    assert [output.token_ids for output in outputs] == [beam.token_ids for beam in expected]
    assert [o.score for o in outputs] == pytest.approx([e.score for e in expected], abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "t5"])
def test_graphs_outlast_an_update_and_are_captured_again_after_sleep(tiny, architecture):
    small = (
        {"num_layers": 1, "num_heads": 1} if architecture == "t5" else {"num_key_value_heads": 1}
    )
    module = modules.load(tiny(architecture, **small))
    with Engine(module, Options(**OPTIONS, enable_beam_search_kernel=False)) as engine:
        model = engine._thread.core.model
        runner = model.runner
        engine.update_weights(modules.train(module))
        assert model.runner is runner
        expected = modules.true_logprobs(module, PROMPT)
        assert modules.logprobs(engine, PROMPT) == pytest.approx(expected, abs=1e-3)
        with engine.asleep():
            pass
        assert isinstance(model.runner, graphs.Graphed)
        assert modules.logprobs(engine, PROMPT) == pytest.approx(expected, abs=1e-3)


def test_rankings_under_each_rule_share_a_batch_and_equal_brute_force(folder):
    engine = Rig(folder, **OPTIONS, enable_beam_search_kernel=True)
    sequences = [[40, 50], [40, 51], [41, 50], [42, 52], [42, 53]]
    entries = [
        {"id": at, "token_ids": tokens, "attributes": {"kind": at % 2}}
        for at, tokens in enumerate(sequences)
    ]
    params = {"candidates": entries, "exclude": [0], "max_per": {"kind": 1}}
    rules = "vocabulary", "level", "catalog"
    results = [engine.add_rank(PROMPT, softmax_over=rule, **params) for rule in rules]
    engine.run()
    for rule, result in zip(rules, results, strict=True):
        truth, _ = true_ranking(folder, PROMPT, entries, "none", 0, entries[1:], rule)
        assert_ranked_as(result().results, capped(truth, params["max_per"]))


def test_a_wrong_model_kernel_stops_the_load_and_names_its_flag(folder, monkeypatch):
    monkeypatch.setattr(attention, "_NO_WINDOW", 200)  # No short run could tell.
    with pytest.raises(LoadError, match=r"attention kernel differs.*--no-enable-model-kernels"):
        load_model(folder, Options(**OPTIONS))
    monkeypatch.delattr(layers, "TritonKernels")
    load_model(folder, Options(**OPTIONS, enable_model_kernels=False))


def test_a_wrong_beam_search_kernel_stops_the_load_and_names_its_flag(monkeypatch):
    right = select.select
    monkeypatch.setattr(select, "select", lambda logits, table: right(logits * 1.01, table))
    with pytest.raises(LoadError, match="--no-enable-beam-search-kernel"):
        devices.select_kernel(DEVICE, Options(enable_beam_search_kernel=True))
    devices.select_kernel(DEVICE, Options(enable_beam_search_kernel=False))


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(LoadError, match=r"need Triton.*--no-enable-model-kernels"):
        devices.model_kernels(DEVICE, torch.float32, Options())


def test_quantization_is_refused_by_name():
    with pytest.raises(LoadError, match="--quantize int8"):
        devices.model_kernels(DEVICE, torch.float32, Options(quantize="int8"))

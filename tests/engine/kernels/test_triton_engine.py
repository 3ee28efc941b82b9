"""The engine as it runs on a GPU, from the load-time checks on, in Triton's interpreter."""

import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

pytest.importorskip("triton", reason="Triton runs on Linux only")

from triton.runtime.interpreter import InterpretedFunction

from hornbeam.engine import Options
from hornbeam.engine.errors import LoadError
from hornbeam.engine.kernels import devices
from hornbeam.engine.kernels.cuda import attention, layers, select
from hornbeam.engine.model import graphs
from hornbeam.engine.model.loading import load_model
from tests.engine.rig import Rig, processor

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


@pytest.fixture(scope="module")
def engine(folder):
    return Rig(folder, **OPTIONS)


def test_a_whole_beam_search_equals_transformers(engine, folder):
    assert isinstance(engine.core.model.runner, graphs.GraphedDecoder)
    outputs = engine.generate(PROMPT, beam_width=4, max_tokens=4).outputs
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([PROMPT]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=4,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert [output.token_ids for output in outputs] == expected.sequences[:, 6:].tolist()
    scores = [output.score for output in outputs]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


def test_a_step_makes_two_uploads_and_one_read_back_whatever_its_requests(engine, monkeypatch):
    catalog = processor("catalog", entries=[[7, 8, 9], [7, 9, 9], [8, 8, 8]])
    engine.add(PROMPT, beam_width=3, max_tokens=2, min_tokens=2)
    engine.add([11, 12], beam_width=2, logits_processors=[catalog])
    engine.add([13], max_tokens=2, logits_processors=[processor("no_repeat_ngram", size=2)])
    calls = Counter()

    def counted(copy, *args):
        calls[copy.__name__] += 1
        return copy(*args)

    for module in [module for name, module in sys.modules.items() if name.startswith("hornbeam.")]:
        for name in vars(module).keys() & {"upload_into", "upload", "download"}:
            monkeypatch.setattr(module, name, partial(counted, vars(module)[name]))
    engine.step(2)  # the prompts, then the beams
    assert calls == {"upload_into": 2, "upload": 2, "download": 2}
    engine.run()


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

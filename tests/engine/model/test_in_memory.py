"""An engine from a module, and the updates of its weights."""

import copy
import random
from pathlib import Path

import numba
import numpy as np
import peft
import pytest
import torch
from transformers import LlamaForCausalLM

from hornbeam.engine import Engine, HornbeamError, Options, RankParams
from hornbeam.engine.kernels.cpu import layers
from hornbeam.engine.model import memory
from tests.engine.model.modules import load, logprobs, options, train, true_logprobs
from tests.tiny import DECODERS, ENCODER_DECODERS, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED, NO_ZERO_ROW = {"tie_word_embeddings": True}, {"pad_token_id": None}
TABLES = ["embed_tokens", "lm_head"]


def agrees(engine, model, tolerance=2e-3):
    return logprobs(engine) == pytest.approx(true_logprobs(model), abs=tolerance)


def follows(model, engine, tolerance=2e-3):
    """Holds the engine to the module at first, after an update, and after a sleep."""
    with engine:
        assert agrees(engine, model, tolerance)
        assert not agrees(engine, train(model), tolerance)  # The engine has its own copy.
        engine.update_weights(model)
        assert agrees(engine, model, tolerance)
        engine.update_weights(copy.deepcopy(train(model, 1).state_dict()))
        assert agrees(engine, model, tolerance)
        engine.update_weights(model)
        with engine.asleep():
            train(model, 2)
        assert agrees(engine, model, tolerance)


@pytest.mark.parametrize("architecture", DECODERS | ENCODER_DECODERS)
def test_the_engine_follows_a_module(tiny, architecture):
    model = load(tiny(architecture))
    follows(model, Engine(model, options()))


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "t5", "mbart"])
def test_plain_torch_kernels_follow_it_too(tiny, architecture):
    model = load(tiny(architecture))
    follows(model, Engine(model, options(enable_model_kernels=False)))


def test_onednn_follows_it_too(tiny, monkeypatch):
    monkeypatch.setattr(layers, "has_feature", lambda name: False)
    model = load(tiny("qwen2"))
    follows(model, Engine(model, options()))


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("t5", {"dtype": "float16"}),
        pytest.param("qwen3", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("gpt2", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("mbart", {"quantize": "int8"}, marks=pytest.mark.slow),
    ],
)
def test_an_update_rounds_as_a_load_does(tiny, architecture, fields):
    model = load(tiny(architecture))
    with Engine(tiny(architecture), options(**fields)) as updated:
        updated.update_weights(train(model))
        with Engine(model, options(**fields)) as loaded:
            assert logprobs(updated) == pytest.approx(logprobs(loaded), abs=1e-3)
            assert agrees(loaded, model, 1)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_weights_that_outgrow_16_bits_are_not_rounded(tiny, architecture):
    narrow = load(tiny(architecture), torch.bfloat16)
    with Engine(narrow, options()) as engine:
        engine.update_weights(train(narrow))
        wide = narrow.float()
        assert agrees(engine, wide)
        engine.update_weights(train(wide))
        assert agrees(engine, wide)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_checkpoints_engine_takes_updates_and_leaves_its_files(tiny, kernels):
    model, file = load(folder := tiny(**TIED)), Path(tiny(**TIED), "model.safetensors")
    saved = file.read_bytes()
    with Engine(folder, options(enable_model_kernels=kernels)) as engine:
        with engine.asleep():
            pass
        assert agrees(engine, model)
        headless = train(model).state_dict()
        del headless["lm_head.weight"]  # A saved checkpoint lacks it too.
        engine.update_weights(headless)
        assert agrees(engine, model)
    assert file.read_bytes() == saved


@pytest.mark.parametrize(
    ("architecture", "config", "lora"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", TIED | NO_ZERO_ROW, {"target_modules": TABLES, "use_dora": True}),
        ("llama", TIED, {"modules_to_save": [*TABLES, "norm"]}),
        ("gemma3", {}, {"trainable_token_indices": [10, 20, 31]}),
        ("qwen2", {}, {"lora_bias": True}),
        ("gpt2", {}, {"use_dora": True, "fan_in_fan_out": True}),
        ("t5", {}, {"target_modules": ["q", "v", "lm_head"]}),
    ],
)
def test_the_engine_follows_a_peft_module(tiny, architecture, config, lora):
    model = peft.get_peft_model(load(tiny(architecture, **config)), peft.LoraConfig(r=2, **lora))
    follows(model.eval(), Engine(model, options()))


def test_an_update_takes_the_adapters_that_are_active(tiny):
    base = load(tiny())
    with Engine(tiny(), options()) as engine:
        plain, config = logprobs(engine), peft.LoraConfig(modules_to_save=["lm_head"])
        model = train(peft.get_peft_model(base, config).eval())
        with pytest.raises(HornbeamError, match="pass the module itself"):
            engine.update_weights(model.state_dict())
        model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
        for adapter in "default", "other":
            model.set_adapter(adapter)
            engine.update_weights(train(model))
            assert agrees(engine, model)
        model.merge_adapter()
        engine.update_weights(model.state_dict())
        assert agrees(engine, model)
        model.unmerge_adapter()
        with model.disable_adapter():
            engine.update_weights(model)
        assert logprobs(engine) == pytest.approx(plain, abs=1e-3)


class OwnLoss(LlamaForCausalLM):
    temperature = 1

    def __init__(self, config):
        super().__init__(config)
        self.value_head, self.dropout = torch.nn.Linear(4, 1), torch.nn.Dropout()

    def forward(self, input_ids, **fields):
        output = super().forward(input_ids, **fields)
        output.logits = self.dropout(output.logits) / self.temperature
        return output


def test_a_subclass_is_served_only_if_it_gives_the_plain_logits(tiny):
    model = OwnLoss.from_pretrained(tiny())
    follows(model, Engine(model, options()))
    model.temperature = 0.9
    with pytest.raises(HornbeamError, match=r"logits differ by 11\.1%.*LlamaForCausalLM"):
        Engine(model, options())


def test_a_hook_or_a_tensor_that_will_change_the_logits_is_refused(tiny):
    model = load(tiny())
    model.enable_input_require_grads()  # Its hook changes no value.
    Engine(model, options()).close()
    with model.lm_head.register_forward_hook(lambda *parts: 2 * parts[2]):  # noqa: SIM117
        with pytest.raises(HornbeamError, match="logits differ by 100"):
            Engine(model, options())
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(325))
    with pytest.raises(HornbeamError, match=r"depend on lm_head\.bias"):
        Engine(model, options())
    assert model.lm_head.bias.grad is None


def test_wrappers_and_their_prefixes_are_taken_off(tiny):
    model = load(tiny())
    model.model.layers[0].mlp = torch.compile(model.model.layers[0].mlp, backend="eager")
    wrapped = torch.nn.DataParallel(torch.compile(model))
    with Engine(wrapped, options()) as engine:
        train(model)
        engine.update_weights(wrapped.state_dict())
        assert agrees(engine, model)


@pytest.mark.parametrize("adapted", [False, True])
def test_the_trainers_state_is_left_as_it_was(tiny, adapted):
    model, tokenizer = OwnLoss.from_pretrained(tiny(), attention_dropout=0.5), make_tokenizer()
    model = (peft.get_peft_model(model, peft.LoraConfig()) if adapted else model).train()
    model.lm_head.eval()
    model(torch.tensor([[5, 6]])).logits.sum().backward()
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=9)

    def state():
        return (
            [
                (name, p.data_ptr(), p.tolist(), p.requires_grad, p.grad is None or p.grad.tolist())
                for name, p in model.named_parameters()
            ],
            [(name, part.training, *vars(part)) for name, part in model.named_modules()],
            [p.untyped_storage().resizable() for p in model.parameters()],
            (model.config.to_dict(), model.config._attn_implementation),
            (tokenizer.backend_tokenizer.padding, tokenizer.backend_tokenizer.truncation),
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
            (torch.get_num_threads(), numba.get_num_threads(), torch.is_grad_enabled()),
            torch.get_default_dtype(),
        )

    before = state()
    with Engine(model, options(threads=1), tokenizer=tokenizer) as engine:
        engine.update_weights(model)
        with engine.asleep():
            assert state() == before
        assert engine.rank_sync("The capital", RankParams(candidates=["is"])).proven == 1
    assert state() == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.norm.weight": None}, r"model\.norm\.weight is missing"),
        ({"model.norm.weight": torch.ones(1)}, r"norm\.weight has the shape \[1\], not \[32\]"),
        ({"model.norm.weight": [1.0] * 32}, r"norm\.weight is \[1\.0.*not a tensor"),
        ({"model.norm.weight": torch.ones(32, device="meta")}, r"norm\.weight holds no values"),
        ({"model.norm.weight": torch.ones(32).double()}, r"norm\.weight needs torch\.float64"),
        ({"model.norm.weight": torch.ones(32).char()}, r"norm\.weight is torch\.int8"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, r"no place for model\.layers\.2"),
        ({"lm_head.weight": torch.ones(325, 32)}, r"embed_tokens\.weight and lm_head\.weight"),
        ({7: torch.ones(1)}, "neither a module nor a state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_the_old_ones_serve(tiny, change, words):
    model = load(tiny(**TIED))
    with Engine(model, options()) as engine:
        state = train(copy.deepcopy(model)).state_dict() | change
        with pytest.raises(HornbeamError, match=words):
            engine.update_weights({name: t for name, t in state.items() if t is not None})
        assert agrees(engine, model)
        with engine.asleep():
            pass
        assert agrees(engine, model)


def diverge(part):
    for weight in part.parameters(recurse=False):
        weight.data *= torch.nan


def adapted(config):
    return lambda model: Engine(peft.get_peft_model(model, config))


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda model: Engine(model.model), "no language-model head"),
        (lambda model: Engine(model.to("meta")), "holds no values"),
        (lambda model: Engine(model.apply(diverge)), "own logits are NaN"),
        (lambda model: Engine(torch.nn.Sequential(model)), "pass the one inside it"),
        (lambda model: Engine(model.state_dict()), "model must be a name"),
        (lambda model: Engine(model, make_tokenizer()), "as tokenizer="),
        (lambda model: Engine(model, tokenizer="gpt2"), "tokenizer must be"),
        (lambda model: Engine(model, Options(adapter="a")), "pass a peft module"),
        (adapted(peft.IA3Config()), "k_proj is a peft Linear, not plain LoRA"),
        (adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "PROMPT"),
    ],
)
def test_what_cannot_be_served_is_refused(tiny, start, words):
    with pytest.raises(HornbeamError, match=words):
        start(load(tiny()))


def test_the_default_cache_leaves_the_memory_to_the_trainer(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 10_240_000)
    slot = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, and bytes
    for model, share in (load(tiny()), 0.05), (tiny(), 0.25):
        with Engine(model, Options(device="cpu")) as engine:
            assert engine.stats().cache_tokens == 10_240_000 * share // slot

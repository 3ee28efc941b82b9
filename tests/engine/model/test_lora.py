"""A merged adapter must give what peft computes with the adapter attached and not merged."""

import asyncio
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hornbeam.engine import Engine, Options, Params
from hornbeam.engine.core.step import Core
from hornbeam.engine.errors import LoadError
from hornbeam.engine.model.checkpoint import Checkpoint
from tests.engine.oracles import assert_ranked_as, generate_beams
from tests.tiny import make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [20, 21, 22, 23]
ATTENTION = ["q_proj", "v_proj"]
ADDED = ["<a_1>", "<b_2>"]
SIZE = len(make_tokenizer())
NEW_ROWS = [SIZE, SIZE + 1]
OPTIONS = {"device": "cpu", "dtype": "float32", "cache_tokens": 256}


def train(base, folder, size=None, save="auto", **config):
    """Saves an adapter of random weights, and returns peft's model. `size` resizes its base."""
    has_encoder = AutoConfig.from_pretrained(base).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_pretrained(base, attn_implementation="eager")
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(ADDED)
        tokenizer.save_pretrained(folder)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ATTENTION} | config)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=save)
    return model


def load(model, adapter=None):
    return Engine(str(model), Options(adapter=adapter and str(adapter), **OPTIONS))


def beams(engine, prompt):
    return asyncio.run(engine.generate(prompt, Params(beam_width=3, max_tokens=4))).outputs


def assert_answers_as(trained, model, adapter=None, prompt=PROMPT):
    with load(model, adapter) as engine, patch("tests.engine.oracles.network", lambda _: trained):
        assert_ranked_as(beams(engine, prompt), generate_beams("", prompt, 3, 4))


def assert_merges_to(trained, model, adapter=None):
    """Quicker than an engine, and covers every token. Returns the tokenizer."""
    merged, tokenizer = Checkpoint.find(str(model), adapter and str(adapter)).read(torch.float32)
    tokens = torch.arange(len(tokenizer))[None]
    inputs = {"input_ids": tokens}
    if merged.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    assert not any(".lora_" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(**inputs).logits, trained(**inputs).logits, atol=1e-3, rtol=0)
    return tokenizer


def refusal(model, adapter=None):
    with pytest.raises(LoadError) as raised:
        load(model, adapter)
    assert str(adapter or model) in raised.value.message
    return raised.value.message


@pytest.mark.parametrize("size", [None, SIZE + 2])
def test_an_adapter_is_merged_wherever_it_lies(tiny, tmp_path, size):
    own, beside = tmp_path / "own", tmp_path / "beside"
    trained = train(tiny(), own, size)
    shutil.copytree(tiny(), beside)
    shutil.copytree(own, beside, dirs_exist_ok=True)
    trained.config.save_pretrained(own)  # A configuration alone does not make it a base model.
    assert_answers_as(trained, tiny(), own)
    for model, adapter in [(own, None), (beside, None), (beside, beside)]:
        assert_merges_to(trained, model, adapter)


TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("architecture", "fields", "config"),
    [
        ("llama", {}, {"use_dora": True, "use_rslora": True, "target_modules": "all-linear"}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": TABLES}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {}, {"target_modules": ["c_attn"], "bias": "all"}),
        ("t5", {}, {"target_modules": ["q", "v", "lm_head"]}),
    ],
)
def test_kinds_of_adapter(tiny, tmp_path, architecture, fields, config):
    assert_merges_to(train(tiny(architecture, **fields), tmp_path, **config), tmp_path)


@pytest.mark.parametrize(
    ("architecture", "fields", "config"),
    [
        ("llama", {}, {"modules_to_save": TABLES}),
        ("llama", {"vocab_size": SIZE + 40}, {"modules_to_save": TABLES}),
        ("llama", TIED, {"modules_to_save": TABLES}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": TABLES}),
        ("llama", TIED, {"trainable_token_indices": NEW_ROWS, "save": False}),
        ("t5", {}, {"target_modules": ["q", "v"]}),
        ("flan_t5", {}, {"target_modules": ["q"], "modules_to_save": TABLES}),
        ("bart", {}, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapter_brings_its_own_tokens(tiny, tmp_path, architecture, fields, config):
    base = tiny(architecture, **fields)
    trained = train(base, tmp_path, SIZE + 2, **config)
    assert assert_merges_to(trained, base, tmp_path).encode("".join(ADDED)) == NEW_ROWS


def test_the_engine_serves_added_tokens_with_a_head_that_was_tied(tiny, tmp_path):
    trained = train(tiny(**TIED), tmp_path, SIZE + 2, target_modules=TABLES)
    assert_answers_as(trained, tmp_path, prompt=PROMPT + NEW_ROWS)


def test_resizing_leaves_flan_t5_its_own_head(tmp_path):
    base = Path(save_model(tmp_path / "base", "flan_t5"))
    weights = {name: w.clone() for name, w in load_file(base / "model.safetensors").items()}
    weights["lm_head.weight"] = torch.randn_like(weights["shared.weight"])
    save_file(weights, base / "model.safetensors")
    trained = train(base, tmp_path, SIZE + 2, target_modules=["q"])
    trained.get_output_embeddings().weight = torch.nn.Parameter(torch.randn(SIZE + 2, 32))
    trained.save_pretrained(tmp_path)
    assert_answers_as(trained, tmp_path)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "adds tokens, such as '<a_1>', but holds no embeddings"),
        ({"modules_to_save": ["embed_tokens"]}, "leaves part of lm_head.weight unset"),
    ],
)
def test_added_tokens_without_weights_are_refused(tiny, tmp_path, config, words):
    train(tiny(), tmp_path, SIZE + 2, save=False, **config)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "fields", "words"),
    [
        ("llama", {"hidden_size": 64}, "size mismatch"),
        ("llama", {"num_hidden_layers": 1}, "no place for its model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("qwen2", {}, "a llama model"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tiny, tmp_path, architecture, fields, words):
    train(tiny(), tmp_path)
    assert words in refusal(tiny(architecture, **fields), tmp_path)


def test_a_base_of_another_name_is_logged(tiny, tmp_path, caplog):
    train(tiny(), tmp_path)
    Checkpoint.find(tiny(seed=1), str(tmp_path)).read(torch.float32)
    assert f"trained on {tiny()}. Check that {tiny(seed=1)}" in caplog.text


def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config)
    model.save_pretrained(tmp_path / "prompt")
    assert "PROMPT_TUNING" in refusal(tmp_path / "prompt")
    train(tiny(), tmp_path / "activated", alora_invocation_tokens=[21], task_type="CAUSAL_LM")
    assert "aLoRA" in refusal(tmp_path / "activated")


def test_an_adapter_is_never_ignored(tiny, tmp_path, monkeypatch):
    beside, other = shutil.copytree(tiny(), tmp_path / "beside"), tmp_path / "other"
    train(tiny(), beside)
    train(tiny(), other)
    assert "an adapter of its own" in refusal(beside, other)
    assert "with adapter_config.json" in refusal(tiny(), tmp_path)
    with monkeypatch.context() as context:
        context.setitem(sys.modules, "peft", None)
        assert "hornbeam[lora]" in refusal(beside)
    (other / "adapter_model.safetensors").unlink()
    assert "lacks adapter_model.safetensors" in refusal(tiny(), other)
    (beside / "adapter_config.json").unlink()
    assert "lacks adapter_config.json" in refusal(beside)


def test_an_adapter_whose_base_has_moved_says_what_to_do(tiny, tmp_path):
    trained, file = train(tiny(), tmp_path), tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}
    file.write_text(json.dumps(config))
    assert "give the base model as MODEL, with --adapter" in refusal(tmp_path)
    assert_merges_to(trained, tiny(), tmp_path)


def test_the_draft_model_does_not_get_the_adapter(tiny, tmp_path):
    train(tiny(), tmp_path)
    draft = tiny(num_hidden_layers=1)  # The adapter would not fit it.
    options = Options(adapter=str(tmp_path), speculate="draft", draft_model=draft, **OPTIONS)
    assert Core.load(tiny(), options).draft_model.model.info.name == draft


def test_a_young_adapter_survives_its_merge_into_bfloat16(tiny, tmp_path):
    """Most of its changes are smaller than the step from one bfloat16 value to the next."""
    base = tmp_path / "base"
    shutil.copytree(tiny(), base)
    before = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    before.save_pretrained(base)
    train(base, tmp_path, lora_alpha=0.02, target_modules="all-linear")
    checkpoint = Checkpoint.find(str(tmp_path), None)
    assert checkpoint.stored_dtype() == torch.float32

    def weights(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()

    exact, rounded = (weights(checkpoint.read(t)[0]) for t in (torch.float32, torch.bfloat16))
    change = exact - weights(before)

    def share_kept(after):
        return float((after - weights(before)) @ change / (change @ change))

    assert share_kept(exact.bfloat16()) < 0.5
    assert share_kept(rounded) == pytest.approx(1, abs=0.1)

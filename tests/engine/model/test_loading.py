import asyncio
import json
import logging
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from hornbeam.engine import Engine, Options, Params
from hornbeam.engine.errors import InvalidRequest, LoadError
from hornbeam.engine.model.context import context_length
from tests.engine.oracles import assert_ranked_as, transformers_beams
from tests.engine.rig import Rig
from tests.tiny import DECODERS, save_model


def refusal(model, **options):
    with pytest.raises(LoadError) as raised:
        Engine(str(model), Options(**{"dtype": "float32", "cache_tokens": 64} | options))
    assert "\n" not in raised.value.message
    return raised.value.message


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("BertConfig", "encoder-only"),
        ("RobertaConfig", "encoder-only"),
        ("MambaConfig", "recurrent"),
        ("RwkvConfig", "recurrent"),
        ("JambaConfig", "recurrent"),
        ("Lfm2Config", "conv"),
        ("Llama4TextConfig", "chunked_attention"),
        ("BloomConfig", "does not let its attention be replaced"),
        ("BltConfig", "not a single stack of attention layers"),
        ("ViTConfig", "not a causal language model"),
        ("WhisperConfig", "Pegasus run, not whisper"),
    ],
)
def test_an_unsupported_architecture_is_refused_with_the_reason(tmp_path, config, reason):
    fields = {"num_hidden_layers": 2, "full_attn_idxs": [1]} if config == "Lfm2Config" else {}
    getattr(transformers, config)(**fields).save_pretrained(tmp_path)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "newest"}, "does not know its model_type, newest"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
        ({"hidden_size": 8}, "names no model_type"),
        ({"model_type": "bert", "is_decoder": True}, "as a decoder by itself"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "encoder-only"),
    ],
)
def test_a_configuration_is_refused_for_what_is_wrong_with_it(tmp_path, fields, reason):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert reason in refusal(tmp_path)


def test_layers_that_fail_in_the_packed_pass_are_named_as_the_cause(tiny, monkeypatch):
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    forward = mlp.forward  # The engine takes the weights out of their modules.
    monkeypatch.setattr(mlp, "forward", lambda m, x: forward(m, x) + 0 * m.dense_h_to_4h.weight[0])
    assert "gpt_neox runs in transformers, but fails in Hornbeam's" in refusal(tiny("gpt_neox"))


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("config", "fields", "reason"),
    [
        ("GptOssConfig", {"num_local_experts": 4, "head_dim": 8}, "attention sinks"),
        ("DeepseekV3Config", LATENT | {"num_key_value_heads": 4}, "different sizes"),
        ("DiffLlamaConfig", {}, "use attention more than once"),
    ],
)
def test_attention_that_is_not_implemented_is_refused(
    tmp_path, monkeypatch, config, fields, reason
):
    monkeypatch.setitem(DECODERS, "other", (config, DECODERS["llama"][1] | fields))
    assert reason in refusal(save_model(tmp_path, "other"))


def test_a_model_whose_packed_run_differs_is_refused(tiny, monkeypatch):
    """This one mixes each token with the one before it, as a convolution would."""
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x + 0.1 * x.roll(1, 1)))
    assert "a packed run differs from its plain forward pass" in refusal(tiny("gpt_neox"))


def test_a_window_that_differs_is_refused_though_no_short_prompt_reaches_it(tiny, monkeypatch):
    """This one has a window in its configuration, but attends to everything."""
    folder, module = tiny("phi3", sliding_window=100), transformers.models.phi3.modeling_phi3
    Engine(folder, Options(cache_tokens=64)).close()
    monkeypatch.setattr(module, "create_sliding_window_causal_mask", module.create_causal_mask)
    assert "a packed run differs from its plain forward pass" in refusal(folder)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    file = Path(save_model(tmp_path), "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del weights["model.norm.weight"]
    save_file(weights, file)
    assert "lacks weights, such as model.norm.weight" in refusal(tmp_path)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "bart", "marian"])
def test_a_checkpoint_without_a_tokenizer_serves_token_ids(tmp_path, architecture):
    model = save_model(tmp_path, architecture)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    rig, prompt = Rig(model, dtype="float32"), [20, 21, 22]
    outputs = rig.generate(prompt, beam_width=3, max_tokens=5).outputs
    assert_ranked_as(outputs, transformers_beams(model, prompt, 3, 5))
    with pytest.raises(InvalidRequest, match="tokenizer"):
        rig.add("Paris")
    assert "--chat-template" in refusal(model, chat_template="{{ messages }}")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{")])
def test_a_broken_tokenizer_is_not_taken_for_none(tmp_path, damage):
    damage(Path(save_model(tmp_path, "gpt2"), "tokenizer.json"))
    assert f"the tokenizer of {tmp_path} cannot be read" in refusal(tmp_path)


def test_a_folder_without_a_model_is_refused(tmp_path):
    assert f"Cannot load the model {tmp_path}" in refusal(tmp_path)


def test_an_unknown_device_is_refused(tiny):
    assert "--device" in refusal(tiny(), device="tpu")


LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 32,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


@pytest.mark.parametrize(
    ("architecture", "rope", "config"),
    [
        ("phi3", LONGROPE, {"original_max_position_embeddings": 32}),
        ("llama", LONGROPE | {"factor": 16.0}, {}),
        ("llama", DYNAMIC, {"max_position_embeddings": 32}),
        ("gpt_neox", DYNAMIC | {"partial_rotary_factor": 0.5}, {"max_position_embeddings": 32}),
    ],
)
def test_the_context_ends_where_rotary_scaling_would_switch(
    tmp_path, caplog, architecture, rope, config
):
    model = save_model(tmp_path, architecture, rope_parameters=rope | {"rope_theta": 1e4}, **config)
    with caplog.at_level(logging.WARNING):
        rig = Rig(model, dtype="float32")
    assert f"capped at 32 tokens, where {rope['rope_type']} rotary scaling starts" in caplog.text

    prompt = list(range(100, 126))
    outputs = rig.generate(prompt, beam_width=3, max_tokens=6).outputs
    assert_ranked_as(outputs, transformers_beams(model, prompt, 3, 6))
    with pytest.raises(InvalidRequest, match="context of 32 tokens"):
        rig.add(prompt, max_tokens=7)


@pytest.mark.parametrize(
    ("architecture", "field"), [("t5", "n_positions"), ("llama", "max_position_embeddings")]
)
def test_max_context_raises_the_context_where_positions_are_relative(tiny, architecture, field):
    model, prompt = tiny(architecture, **{field: 16}), list(range(100, 140))
    with pytest.raises(InvalidRequest, match="16"):
        Rig(model, dtype="float32").add(prompt, max_tokens=1)
    with Engine(model, Options(dtype="float32", cache_tokens=256, max_context=64)) as engine:
        outputs = asyncio.run(engine.generate(prompt, Params(beam_width=3, max_tokens=20))).outputs
    assert_ranked_as(outputs, transformers_beams(model, prompt, 3, 20))


@pytest.mark.parametrize("architecture", ["gpt2", "bart", "m2m100"])
def test_max_context_may_only_lower_a_table_of_positions(tiny, architecture):
    model = tiny(architecture)
    assert "--max-context 513 is past 512 tokens" in refusal(model, max_context=513)
    assert context_length(transformers.AutoConfig.from_pretrained(model), 100) == 100


def test_max_context_cannot_pass_where_rotary_scaling_would_switch():
    config = transformers.LlamaConfig(rope_parameters=DYNAMIC | {"rope_theta": 1e4})
    with pytest.raises(LoadError, match="where dynamic rotary scaling starts"):
        context_length(config, config.max_position_embeddings + 1)

"""Tiny models with random weights, saved as a user's checkpoint would be."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

PAD, BOS, EOS = range(3)
CONTEXT = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CORPUS = (
    "The capital of France is Paris, and New York City is not the capital of New York. "
    'The review is positive, negative or neutral. {"name": "the thing", "answer": true} '
) * 2

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_WINDOWED = _GROUPED | {"sliding_window": 6}
_MIXED = {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
# Its full layers have larger and fewer heads, and its last two layers read earlier ones' keys.
_GEMMA4 = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": 2 * _MIXED["layer_types"],
    "num_kv_shared_layers": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 5.0,
    "use_bidirectional_attention": "vision",
}
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": CONTEXT,
    "init_std": 0.3,
    "forced_eos_token_id": EOS,
}
_T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 10,
    "decoder_start_token_id": PAD,
    "n_positions": CONTEXT,
}
DECODERS = {
    "llama": ("LlamaConfig", _GROUPED),
    "qwen2": ("Qwen2Config", _GROUPED),
    "qwen3": ("Qwen3Config", _GROUPED | {"head_dim": 16}),
    "mistral": ("MistralConfig", _WINDOWED),
    "gemma2": ("Gemma2Config", _WINDOWED | _MIXED | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3TextConfig", _WINDOWED | _MIXED),
    "gemma4": ("Gemma4TextConfig", _GEMMA4),
    "phi3": ("Phi3Config", _WINDOWED),
    "gpt2": ("GPT2Config", _DECODER),
    "gpt_neox": ("GPTNeoXConfig", _DECODER),
    "opt": ("OPTConfig", _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3}),
    "mixtral": ("MixtralConfig", _GROUPED | {"num_local_experts": 4}),
}
ENCODER_DECODERS = {
    "t5": ("T5Config", _T5),
    "flan_t5": (
        "T5Config",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": ("BartConfig", _BART | {"decoder_start_token_id": EOS}),
    "marian": ("MarianConfig", _BART | {"decoder_start_token_id": PAD, "scale_embedding": True}),
    "mt5": ("MT5Config", _T5 | {"initializer_factor": 0.5}),
    "umt5": ("UMT5Config", _T5),
    "mbart": ("MBartConfig", _BART | {"decoder_start_token_id": EOS, "scale_embedding": True}),
    "m2m100": (
        "M2M100Config",
        _BART | {"decoder_start_token_id": EOS, "forced_eos_token_id": None},
    ),
    "pegasus": (
        "PegasusConfig",
        _BART | {"decoder_start_token_id": PAD, "activation_function": "relu"},
    ),
}

# With these weights, the outputs of seed 0 end by themselves at many different lengths.
TERSE = {"llama": {"end_weight": -4}, "t5": {"end_weight": -2}, "bart": {"end_weight": 2}}


def make_tokenizer():
    """Byte-level BPE: it spells any text, and most texts in more than one way."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=325,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_model(folder, architecture="llama", seed=0, tokenizer=None, end_weight=1, **config) -> str:
    """`config` overrides fields of the architecture's configuration. `end_weight` scales the
    end token's row of the output layer.
    """
    tokenizer = tokenizer or make_tokenizer()
    name, fields = (DECODERS | ENCODER_DECODERS)[architecture]
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    config = getattr(transformers, name)(**{"vocab_size": len(tokenizer)} | ids | fields | config)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto.from_config(config)
        # Norms and biases start as ones and zeros, which would hide a mistake in using them.
        for vector in [*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(1))]:
            if vector.squeeze().ndim == 1:
                vector += 0.2 * torch.randn_like(vector)
        if end_weight != 1:
            model.get_output_embeddings().weight[EOS] *= end_weight
    if architecture == "bart":
        model.generation_config.forced_bos_token_id = BOS
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

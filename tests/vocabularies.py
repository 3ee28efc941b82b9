"""Tiny tokenizers of each kind, with the added tokens of a recommender."""

import io
import json

import sentencepiece
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, LlamaTokenizer, MarianTokenizer, PreTrainedTokenizerFast

from tests.tiny import BOS, CHAT_TEMPLATE, CORPUS, EOS, PAD, make_tokenizer, save_model

ADDED = ["<a_1>", "<a_2>", "<a_12>", "<b_1>", "<b_2>"]
SPECIAL = ["<item_1>", "<item_2>", "<|answer|>"]
_OWN = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_TEXT = CORPUS + "user: assistant: Next item: Café TM <a_0123456789> item b"
_GERMAN = "Die Hauptstadt von Frankreich ist Paris. Köln und München sind große Städte. " * 2


def train_sentencepiece(text=CORPUS, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split(". ") * 5),
        model_writer=model,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **{"pad_id": PAD, "bos_id": BOS, "eos_id": EOS, "unk_id": 3} | settings,
    )
    return model.getvalue()


def _byte_fallback(folder):
    """As Llama 2's: only a text's first word gets a space."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(vocab_size=380, **settings))
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, pad_token="<pad>")


def _sentencepiece(folder):
    """As T5's: it normalizes, drops white space, and marks every word, even after a marker."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.decoder = decoders.Metaspace()
    return _trained(tokenizer, trainers.BpeTrainer, vocab_size=140)


def _word_level(folder):
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return _trained(tokenizer, trainers.WordLevelTrainer)


def _trained(tokenizer, trainer, **settings):
    trainer = trainer(special_tokens=list(_OWN.values()), show_progress=False, **settings)
    tokenizer.train_from_iterator([_TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_OWN)


KINDS = {
    "byte_level": lambda folder: make_tokenizer(),
    "byte_fallback": _byte_fallback,
    "sentencepiece": _sentencepiece,
    "word_level": _word_level,
}


def save_recommender(folder, kind, architecture):
    tokenizer = KINDS[kind](folder)
    tokenizer.add_tokens(ADDED)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return save_model(folder, architecture, tokenizer=tokenizer)


def save_byt5(folder):
    return save_model(folder, "t5", tokenizer=ByT5Tokenizer(), eos_token_id=1, bos_token_id=None)


def save_marian(folder):
    """From English to German. The two sides differ in their pieces, their ids and their number."""
    sizes = []
    for side, text, size in ("source", CORPUS, 130), ("target", _GERMAN, 70):
        model = train_sentencepiece(text, model_type="bpe", vocab_size=size)
        (folder / f"{side}.model").write_bytes(model)
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        ids = {pieces.id_to_piece(token): token for token in range(len(pieces))}
        (folder / f"{side}.json").write_text(json.dumps(ids))
        sizes.append(len(ids))
    names = "source.model", "target.model", "source.json", "target.json"
    files = [str(folder / name) for name in names]
    tokenizer = MarianTokenizer(*files, bos_token="<s>", separate_vocabs=True)
    return save_model(
        folder / "model",
        "marian",
        tokenizer=tokenizer,
        vocab_size=sizes[0],
        decoder_vocab_size=sizes[1],
        share_encoder_decoder_embeddings=False,
    )


def save_translator(folder, family):
    """With the family's own tokenizer class, and fairseq's order of the special tokens."""
    ids = {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}
    model = train_sentencepiece(CORPUS + _GERMAN, model_type="bpe", vocab_size=120, **ids)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    names = [pieces.id_to_piece(token) for token in range(len(pieces))]
    vocab = {name: token for token, name in enumerate(names)}
    if family == "m2m100":
        (folder / "pieces.model").write_bytes(model)
        (folder / "pieces.json").write_text(json.dumps(vocab))
        files = str(folder / "pieces.json"), str(folder / "pieces.model")
        tokenizer = transformers.M2M100Tokenizer(*files)
    elif family == "nllb":
        splits = [(name[:at], name[at:]) for name in names[4:] for at in range(1, len(name))]
        merges = [pair for pair in splits if set(pair) <= vocab.keys()]
        tokenizer = transformers.NllbTokenizer(vocab, merges)
    else:
        kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        tokenizer = kind(vocab=[(name, -1.0) for name in [*names, "en_XX"]])
    size = max([len(tokenizer) - 1, *getattr(tokenizer, "lang_code_to_id", {}).values()]) + 1
    architecture = "mbart" if family.startswith("mbart") else "m2m100"
    config = {"vocab_size": size, "bos_token_id": 0, "pad_token_id": 1}
    return save_model(folder / "model", architecture, tokenizer=tokenizer, **config)

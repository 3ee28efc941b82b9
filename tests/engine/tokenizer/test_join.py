"""Prompts of any kind and what follows them get the tokens of the whole text."""

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hornbeam.engine import Chat, Params
from hornbeam.engine.tokenizer.join import awaited_closer, takes_space
from tests.engine.oracles import plain_logits
from tests.engine.rig import Rig, processor
from tests.tiny import EOS, save_model

# A prompt, an entry, what stands between them, and what may close the entry beside punctuation.
JOINS = [
    ("The capital is", "Paris", " ", ""),
    ("The capital is", " Paris", "", ""),
    ("The capital is", ", said", "", ""),
    ("I use", ".NET", " ", ""),
    ("The capital is\n\n", "Paris", "", ""),
    ("The capital is\n\n", "\nParis", "", ""),
    ('{"country": "France", "capital": "', "Paris", "", '"'),
    ('{"path": "', "/usr", "", '"'),
    ('He said "it is', "Paris", " ", '"'),
    ('He said "it is" of', "Paris", " ", ""),
    ("x = [1, ", "Paris", "", "]"),
    ("print(", "value", "", ")"),
    ("import os\nos.", "path", "", ""),
    ("if x:\n    ", "return", "", ""),
    ("if x:\n  ", "  return", "", ""),
    ("<answer>", "Paris", "", "</"),
    ("1 法国的首都是", "巴黎", "", "。"),
    ("프랑스의 수도는", "파리", " ", ""),
]
# As Qwen's and Llama 3's: a sign joins the word after it, and a script without spaces is one word.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
OTHERS = ["Rome", "x"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    own = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=[*own.values()], initial_alphabet=alphabet, show_progress=False
    )
    texts = [prompt + gap + entry + closer for prompt, entry, gap, closer in JOINS]
    backend.train_from_iterator([*texts, "\n\n", " Par", " wunderbar", " Patr Pat rol"], trainer)
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **own)
    return Rig(save_model(tmp_path_factory.mktemp("joins"), tokenizer=tokenizer), cache_tokens=512)


def as_open_message(text):
    return Chat([{"role": "assistant", "content": text}], continue_final_message=True)


def whole_tokens(rig, prompt, name, params=None, **args):
    chain = [processor(name, **args)]
    result = rig.generate(prompt, logits_processors=chain, **params or {"beam_width": 4})
    return result, {o.entry: result.prompt_token_ids + o.token_ids for o in result.outputs}


@pytest.mark.parametrize(("prompt", "entry", "gap", "closer"), JOINS)
def test_an_entry_has_the_tokens_the_score_and_the_boundary_of_the_whole_text(
    rig, prompt, entry, gap, closer
):
    tokenizer, entries = rig.vocabulary.tokenizer, [entry, *OTHERS]
    expected = tokenizer.encode(prompt + gap + entry)
    result, found = whole_tokens(rig, prompt, "catalog", entries=entries)
    assert found[entry] == expected

    ends = (*"\n\r.,;:!?", *([closer] if closer else []))
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    columns = {EOS} | {t for t, text in enumerate(texts) if text.startswith(ends) and t > EOS}
    if closer in ("</", "。"):  # A token may also be all of it but its last byte.
        columns |= {t for t, p in enumerate(rig.vocabulary.pieces) if p == closer.encode()[:-1]}
    own = expected[len(result.prompt_token_ids) :]
    rows = plain_logits(rig.info.name, result.prompt_token_ids, [own])[0].log_softmax(1)
    logprob = float(rows[range(len(own)), own].sum() + rows[len(own), [*columns]].logsumexp(0))

    rig.catalogs.put("named", entries)
    for asked in {"candidates": entries}, {"catalog": "named"}:
        [ranked] = [r for r in rig.rank(prompt, **asked).results if r.entry == entry]
        assert (ranked.token_ids, ranked.text) == (own, gap + entry)
        assert ranked.logprob == pytest.approx(logprob, abs=1e-4)
    [output] = [output for output in result.outputs if output.entry == entry]
    assert (output.text, output.score) == (gap + entry, pytest.approx(logprob, abs=1e-4))

    if not prompt[-1].isspace():  # transformers trims an open message.
        chat = as_open_message(prompt)
        assert whole_tokens(rig, chat, "catalog", entries=entries, end="boundary")[1] == found
        is_open = closer not in ("", "。")
        assert rig.rank(chat, candidates=entries).end == ("boundary" if is_open else "eos")


@pytest.mark.parametrize(("prompt", "entry", "gap", "closer"), JOINS)
def test_a_forced_prefix_has_the_tokens_of_the_whole_text(rig, prompt, entry, gap, closer):
    expected = rig.vocabulary.tokenizer.encode(prompt + gap + entry + " 1 2")
    params, text = {"max_tokens": 20}, gap + entry + " 1 2"
    result, found = whole_tokens(rig, prompt, "force_prefix", params, text=text)
    assert found[None][: len(expected)] == expected
    assert result.outputs[0].text.startswith(text)


def test_a_prompt_that_ends_within_a_token_gives_its_end_to_no_text(rig):
    """The prompt's " Par" is one token, " Paris" is another, and " Parx" is spelled anew."""
    entries, tokenizer = ["is", "x", "t"], rig.vocabulary.tokenizer
    _, found = whole_tokens(rig, "The capital is Par", "catalog", entries=entries, prefix="")
    assert found == {entry: tokenizer.encode("The capital is Par" + entry) for entry in entries}

    for prompt, entry in (
        ("The capital is Par", "is"),
        ("1 法国的首都是", "巴黎"),
        ("1 法国的首都是", "x"),
    ):
        chain = [processor("catalog", entries=[entry, "巴黎"], include=[entry], prefix="")]
        early, late, result = rig.stream(
            prompt, logits_processors=chain, logprobs=0, stop=prompt[-1]
        )
        [output], updates = result.outputs, early + late
        assert output.text == "".join(update.delta for update in updates) == entry
        for logprobs in output.logprobs, [t for update in updates for t in update.logprobs or ()]:
            assert b"".join(token.bytes for token in logprobs) == entry.encode()


@pytest.mark.parametrize("prompts", [["is\n", "import os\nos."], ["import os\nos.", "is\n"]])
def test_a_prompt_is_joined_alike_whatever_other_prompts_its_request_has(rig, prompts):
    params = Params(logits_processors=[processor("catalog", entries=["path", "\n"], prefix="")])
    together = [request.prompt.tolist() for request in rig.intake.prepare(prompts, params)]
    encode = rig.vocabulary.tokenizer.encode
    assert together == [encode(prompt.removesuffix(".")) for prompt in prompts]


@pytest.mark.parametrize(("text", "word"), [(" is wund", " wunderbar"), (" is ", " Paris")])
def test_a_forced_prefix_may_end_within_a_token(rig, text, word):
    tokenizer = rig.vocabulary.tokenizer
    [token] = tokenizer.encode(word)
    params = {"max_tokens": 2, "logit_bias": {token: 100}}
    result, _ = whole_tokens(rig, "The capital", "force_prefix", params, text=text)
    assert result.outputs[0].token_ids == tokenizer.encode(" is" + word)


@pytest.mark.parametrize(
    ("text", "is_spaced"),
    [
        *((t, True) for t in ["Answer:", "It ended.", "(e.g.", "x =", "a ->", "\n-", "1.", '5"']),
        *(
            (t, True)
            for t in [
                "the dogs'",
                "great.",
                "the letter 'c'",
                "from paris.",
                "<b>a</b>",
                "<a@b.c>",
                "from 北京",
                'he said "no"',
                "I 🎉",
                "a >",
                "**Answer:**",
                "„so“",
            ]
        ),
        *(
            (t, False)
            for t in ["x=", "/usr/", "anti-", "snake_", "std::", "costs $", "by @", "a **"]
        ),
        *(
            (t, False)
            for t in [
                "y = np.",
                "f(self.",
                "import os\nif os.",
                "à l'",
                "<b>",
                "</think>",
                '["a","',
                "it's '",
                "「",
            ]
        ),
        *((t, False) for t in ["```", "run `", 'r"', "¿", "«", "ภาษา", "答案\uff1a", '他说"']),
    ],
)
def test_where_a_space_goes(text, is_spaced):
    assert takes_space(text) == is_spaced


@pytest.mark.parametrize(
    ("text", "closer"),
    [
        *(
            (text, None)
            for text in [
                "it's (a) b",
                "<a_12>",
                "<br/>",
                "</b>",
                "(a\nb",
                "1) a",
                "the '90s",
                "sad :( so",
                "a (b. Class:",
            ]
        ),
        *[('f(a, "b (c)", ', ")"), (r'"a \" b', '"'), ('"a :) b', '"'), ("<td class='a'>\n", "</")],
    ],
)
def test_what_a_text_leaves_open(text, closer):
    assert awaited_closer(text) == closer


@pytest.mark.hub
def test_real_models_score_joins_as_whole_texts():
    smol = Rig("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", cache_tokens=256)
    spaced, bare = (
        smol.rank("The capital of France is", candidates=[gap + "Paris", gap + "Rome"]).results[0]
        for gap in (" ", "")
    )
    assert (spaced.token_ids, spaced.logprob) == (bare.token_ids, pytest.approx(bare.logprob))
    prompt = '{"country": "France", "capital": "'
    best = smol.rank(prompt, candidates=["Paris", "Rome"]).results[0]
    assert (best.text, best.logprob) == ("Paris", pytest.approx(-0.05, abs=0.03))

    t5 = Rig("google-t5/t5-small", dtype="float32", cache_tokens=256)
    prompt = "translate English to German: The house is wonderful."
    chain = [processor("force_prefix", text="Das Haus ist wund")]
    free, forced = (t5.generate(prompt, beam_width=4, logits_processors=c) for c in ([], chain))
    assert forced.outputs[0].text == "Das Haus ist wunderbar."
    assert forced.outputs[0].token_ids == free.outputs[0].token_ids


@pytest.mark.hub
def test_a_forced_prefix_allows_the_tokens_of_any_word_that_it_begins():
    gpt = Rig("distilbert/distilgpt2", dtype="float32", cache_tokens=2048)
    for word in " patrol", " Schmetterling", " unbelievably", " Zanzibar":
        tokens = gpt.vocabulary.tokenizer.encode(word)
        for size in range(1, len(word) + 1):
            params = {"max_tokens": len(tokens), "allowed_token_ids": tokens, "beam_width": 256}
            result, _ = whole_tokens(gpt, "A", "force_prefix", params, text=word[:size])
            assert tokens in [output.token_ids for output in result.outputs], word[:size]

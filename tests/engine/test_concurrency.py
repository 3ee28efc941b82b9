"""The invariants across the engine's threads, on a Marian model whose two vocabularies differ.

transformers splits a target by switching the tokenizer's mode, which another thread could see.
"""

import asyncio
import sys

import pytest
from transformers import AutoTokenizer

from hornbeam.engine import Engine, HornbeamError, Options, Params
from hornbeam.engine.errors import InvalidRequest, PluginError
from tests.engine.oracles import assert_ranked_as, assert_same_answer, transformers_beams
from tests.engine.processors.brute_force import rank
from tests.engine.rig import Rig, processor
from tests.vocabularies import save_marian

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

PROMPTS = ["The capital of France is", "New York City is not", "The review is positive", "Paris"]
CITIES = ["Köln", "München", "Paris", "Die Hauptstadt"]
SEARCHES = [
    {"beam_width": 3, "max_tokens": 6},
    {"max_tokens": 8, "stop": "ist"},
    {"n": 2, "temperature": 1.0, "seed": 0, "max_tokens": 6, "logprobs": 1},
    {"beam_width": 4, "logits_processors": [processor("catalog", entries=CITIES)]},
    {"beam_width": 2, "logits_processors": [processor("regex", pattern="Köln( ist)?")]},
    {
        "beam_width": 2,
        "max_tokens": 8,
        "logits_processors": [processor("require", phrases=["Paris"])],
    },
]
REQUESTS = [(prompt, search) for prompt in PROMPTS for search in SEARCHES]


def failing(input_ids, scores):
    raise RuntimeError("on purpose")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_marian(tmp_path_factory.mktemp("marian"))


@pytest.fixture(scope="module")
def engine(model):
    """Its passes and its cache are small, so requests are chunked and wait for each other."""
    small = {"cache_tokens": 96, "max_batch_tokens": 12, "speculate": "lookup"}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with Engine(model, Options(dtype="float64", plugins={"failing": failing}, **small)) as engine:
        yield engine
    sys.setswitchinterval(interval)


@pytest.fixture(scope="module")
def alone(model):
    rig = Rig(model, draft_tokens=0)
    return [rig.generate(prompt, **search) for prompt, search in REQUESTS]


def beside_uploads(engine, calls):
    """What the calls give while another thread tokenizes targets."""
    entries = [f"{a} {b} {c}" for a in CITIES for b in CITIES for c in CITIES]

    async def main():
        answers = asyncio.gather(*calls, return_exceptions=True)

        def upload():
            while not answers.done():
                engine.catalogs.put("noise", entries)

        await asyncio.to_thread(upload)
        return await answers

    return asyncio.run(main())


def test_alone_each_side_has_its_own_tokens_and_transformers_scores(model, alone):
    tokenizer = AutoTokenizer.from_pretrained(model)
    source = tokenizer(PROMPTS[0]).input_ids
    targets = [tokenizer(text_target=city).input_ids[:-1] for city in CITIES]
    assert targets != [tokenizer(city).input_ids[:-1] for city in CITIES]
    assert max(source) >= len(tokenizer.target_encoder)
    assert_ranked_as(alone[0].outputs, transformers_beams(model, source, 3, 6))
    assert_ranked_as(alone[3].outputs, rank(model, source, targets))
    assert sorted(output.text for output in alone[3].outputs) == sorted(CITIES)


def test_concurrent_clients_get_their_solo_answers_streamed_or_not(engine, alone):
    async def ask(number, prompt, search):
        if number % 5 > 1:
            return await engine.generate(prompt, Params(**search))
        *progress, result = [event async for event in engine.stream(prompt, Params(**search))]
        assert "".join(p.delta for p in progress if p.index == 0) == result.outputs[0].text
        return result

    answers = beside_uploads(engine, [ask(n, *request) for n, request in enumerate(REQUESTS)])
    for answer, expected in zip(answers, alone, strict=True):
        assert answer.prompt_token_ids == expected.prompt_token_ids
        assert_same_answer(answer, expected)


def test_bad_failed_and_cancelled_requests_harm_no_neighbour_and_hold_no_slot(engine, alone):
    async def cancelled():
        events = engine.stream(PROMPTS[0], Params(max_tokens=60, ignore_eos=True))
        await anext(events)
        await events.aclose()

    unspellable = Params(logits_processors=[processor("catalog", entries=["日本"])])
    calls = [
        engine.generate(PROMPTS[0], unspellable),
        engine.generate(PROMPTS[0], Params(logits_processors=["failing"])),
        cancelled(),
        *(engine.generate(prompt, Params(**search)) for prompt, search in REQUESTS[:6]),
    ]
    invalid, failed, withdrawn, *answers = beside_uploads(engine, calls)
    assert (type(invalid), type(failed), withdrawn) == (InvalidRequest, PluginError, None)
    answers.append(asyncio.run(engine.generate(PROMPTS[1], Params(**SEARCHES[0]))))
    for answer, expected in zip(answers, alone[:7], strict=True):
        assert not isinstance(answer, HornbeamError)
        assert_same_answer(answer, expected)
    assert engine.stats().cache_tokens_used == 0

import pytest

from hornbeam.engine.errors import NoLegalOutput
from tests.engine.oracles import assert_ranked_as, network, slow_search
from tests.engine.rig import Rig, processor
from tests.tiny import EOS, make_tokenizer

PROMPT = [40, 41, 300, 7, 99]
TOKENIZER = make_tokenizer()
LETTERS = TOKENIZER.convert_tokens_to_ids(list("abcdef"))


@pytest.fixture(scope="module")
def say(rig):
    """The output of a request whose plugin dictates `text`, and then the end token."""

    def dictate(input_ids, scores, tokens: list[int]):
        scores[:, tokens[input_ids.shape[1] - len(PROMPT)]] = 1e3
        return scores

    def say(text, **params):
        script = processor("dictate", tokens=[*TOKENIZER.encode(text), EOS])
        params = {
            "logits_processors": [script],
            "max_tokens": len(script["args"]["tokens"]),
        } | params
        return rig(plugins={"dictate": dictate}).generate(PROMPT, **params).outputs[0]

    return say


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (" is", "The capital of France"),
        ("ance is Pa", "The capital of Fr"),
        ("pit", "The ca"),
        ("The", ""),
        (["York", "of"], "The capital "),
        (["ital", "capi"], "The "),
        ("\N{DECIDUOUS TREE}", "The capital of France is Paris "),
    ],
)
def test_a_stop_string_ends_the_output_and_is_cut_from_its_text(say, stop, text):
    output = say("The capital of France is Paris \N{DECIDUOUS TREE} New York", stop=stop)
    assert (output.text, output.finish_reason) == (text, "stop")
    stops = [stop] if isinstance(stop, str) else stop
    for tokens, holds_it in (output.token_ids, True), (output.token_ids[:-1], False):
        assert any(s in TOKENIZER.decode(tokens) for s in stops) == holds_it


def test_the_beginning_of_a_stop_string_stays(say):
    assert say("a ab abc", stop="abcd").text == "a ab abc"
    assert say("aaab.", stop="aab").text == "a"


def test_a_stop_string_in_the_prompt_does_not_count(rig):
    params = {"max_tokens": 3, "allowed_token_ids": LETTERS[1:2], "stop": ["a", "ab"]}
    assert rig().generate("a", **params).outputs[0].text == "bbb"


def test_a_stop_string_waits_for_min_tokens(say):
    assert say("1.2.3.4", stop=".", min_tokens=3).text == "1.2"


def test_a_stop_token_is_kept_in_the_tokens_and_not_in_the_text(say):
    (comma,) = TOKENIZER.encode(",")
    output = say("Paris, and", stop_token_ids=[comma])
    assert (output.text, output.token_ids[-1], output.finish_reason) == ("Paris", comma, "stop")


def test_stop_strings_under_beams_equal_the_slow_search(tiny, rig):
    stops = ["ab", "fe", "cc", "dad"]
    bias = dict.fromkeys(LETTERS, 8.0)

    def values(_, logits):
        logits[LETTERS] += 8
        return logits.log_softmax(0)

    def ends(tokens):
        return tokens[-1] == EOS or any(stop in TOKENIZER.decode(tokens) for stop in stops)

    outputs = (
        rig().generate(PROMPT, beam_width=6, max_tokens=8, stop=stops, logit_bias=bias).outputs
    )
    assert_ranked_as(outputs, slow_search(tiny(), PROMPT, [6], 8, values=values, ends=ends))
    assert "stop" in {output.finish_reason for output in outputs}
    for output in outputs:
        whole = TOKENIZER.decode(output.token_ids, skip_special_tokens=True)
        assert output.text == whole[: min(map((whole + "".join(stops)).find, stops))][: len(whole)]


def test_each_sample_stops_on_its_own(rig):
    params = {"n": 8, "temperature": 2.0, "seed": 1, "max_tokens": 12, "allowed_token_ids": LETTERS}
    free, stopped = (rig().generate(PROMPT, stop=stop, **params).outputs for stop in ((), "a"))
    assert [output.text for output in stopped] == [output.text.split("a")[0] for output in free]
    assert len({len(output.text) for output in stopped}) > 2


@pytest.mark.parametrize("params", [{}, {"temperature": 1.0, "n": 6, "seed": 0}, {"beam_width": 4}])
def test_a_stop_string_that_would_break_a_constraint_rules_the_candidate_out(rig, params):
    catalog = [processor("catalog", entries=["x.y", "z"])]
    result = rig().generate(PROMPT, stop="x", logits_processors=catalog, **params)
    assert {output.text for output in result.outputs} == {"z"}
    with pytest.raises(NoLegalOutput, match="catalog and stop"):
        rig().generate(PROMPT, stop=["x", "z"], logits_processors=catalog, **params)


def test_a_stop_string_may_end_a_text_that_the_constraint_accepts(rig):
    regex = [processor("regex", pattern="ab(;cd)?")]
    params = {"stop": ";", "logit_bias": {EOS: -50.0}, "logits_processors": regex}
    (output,) = rig().generate(PROMPT, **params).outputs
    assert (output.text, TOKENIZER.decode(output.token_ids)) == ("ab", "ab;")


@pytest.mark.parametrize("width", [1, 3])
def test_a_checkpoints_forced_tokens_open_and_close_the_output(tiny, width):
    ids = network(tiny("bart")).generation_config
    for output in Rig(tiny("bart")).generate(PROMPT, beam_width=width, max_tokens=4).outputs:
        assert output.token_ids[::3] == [ids.forced_bos_token_id, ids.forced_eos_token_id]
        assert output.finish_reason == "length"

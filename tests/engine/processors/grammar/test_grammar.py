import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput
from tests.engine.oracles import assert_ranked_as
from tests.engine.processors.brute_force import PROMPT, rank
from tests.engine.rig import Rig, processor

SEARCHES = [{}, {"temperature": 1.5, "n": 6, "seed": 0}, {"beam_width": 6}]
# None repeats without bound, so every output can end in time.
PATTERNS = st.recursive(
    st.sampled_from(["the", " is", "New York", r"\d", "[a-c]", "é", "北", "🎉", r"\.", "/", '"']),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map("".join),
        st.tuples(inner, inner).map(lambda pair: f"({'|'.join(pair)})"),
        st.tuples(inner, st.sampled_from(["?", "{2}", "{1,2}"])).map(lambda p: f"({p[0]}){p[1]}"),
    ),
    max_leaves=5,
)


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "integer", "minimum": -20, "maximum": 300},
            {"type": "string", "minLength": 1, "maxLength": 3},
            {"type": "string", "pattern": "^[A-Z]{2}$"},
            {"enum": ["positive", 'a "b"\n', "北京", 1.5]},
        ]
    ),
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2}),
        st.builds(record, name=inner, answer=inner),
        st.tuples(inner, inner).map(lambda pair: {"anyOf": list(pair)}),
    ),
    max_leaves=3,
)


def texts(rig, name, params, **args):
    """Of outputs that must all be complete, and under beams all different."""
    chain = [processor(name, **args)]
    outputs = rig.generate(
        PROMPT, **{"max_tokens": 400, "logits_processors": chain} | params
    ).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    found = [output.text for output in outputs]
    assert len(set(found)) == len(found) or "beam_width" not in params
    return found


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@given(PATTERNS, st.sampled_from(SEARCHES))
def test_every_output_matches_the_regex(tiny, architecture, pattern, params):
    for text in texts(Rig(tiny(architecture)), "regex", params, pattern=pattern):
        assert re.fullmatch(pattern, text, re.ASCII)


@given(SCHEMAS, st.sampled_from(SEARCHES))
def test_every_output_is_valid_under_the_schema(rig, schema, params):
    for text in texts(rig(), "json_schema", params, schema=schema):
        jsonschema.validate(json.loads(text), schema)


def test_a_lark_grammar_yields_its_whole_language(rig):
    lark = 'start: item | "(" item "+" item ")"\nitem: "a" | "the"'
    sums = [f"({left}+{right})" for left in ("a", "the") for right in ("a", "the")]
    assert sorted(texts(rig(), "grammar", {"beam_width": 32}, lark=lark)) == [*sums, "a", "the"]


def test_no_text_is_lost_to_a_longer_lexeme(rig):
    found = texts(rig(), "grammar", {"beam_width": 16}, lark='start: ("a" | "abq" | "c") "bQ"?')
    assert sorted(found) == ["a", "abQ", "abq", "abqbQ", "c", "cbQ"]


@pytest.mark.parametrize("params", [{"beam_width": 8}, {"temperature": 5, "n": 40, "seed": 0}])
def test_branches_that_part_at_the_first_token_are_never_mixed(rig, params):
    assert set(texts(rig(), "regex", params, pattern="a11|b22|c33")) == {"a11", "b22", "c33"}


@pytest.mark.parametrize("ends", [[], [60, 61]])
def test_each_text_is_returned_once(rig, ends):
    params = {"beam_width": 32, "stop_token_ids": ends}
    found = texts(rig(), "regex", params, pattern=" (positive|negative|neutral)")
    assert sorted(found) == [" negative", " neutral", " positive"]


def test_a_text_is_returned_in_its_best_tokenization(tiny, rig):
    engine = rig()
    a, i, n, s = (engine.vocabulary.spell(letter, "")[0] for letter in "ains")
    [whole] = engine.vocabulary.spell("is", "")
    chain = [processor("regex", pattern="[ai][ns]")]
    result = engine.generate(PROMPT, beam_width=16, logits_processors=chain)
    ways = rank(
        tiny(),
        PROMPT,
        [[a, n], [a, s], [i, n], [i, s], [whole]]
        + [
            tokens
            for text in ("an", "as", "in")
            if len(tokens := engine.vocabulary.spell(text, "")) == 1
        ],
        length_penalty=1,
    )
    best = {engine.vocabulary.join(way.token_ids): way for way in reversed(ways)}
    assert_ranked_as(result.outputs, sorted(best.values(), key=lambda way: -way.score))


def test_digits_are_ascii(rig):
    assert sorted(texts(rig(), "regex", {"beam_width": 32}, pattern=r"\d")) == list("0123456789")


def test_white_space_has_one_style_unless_it_is_flexible(rig):
    args = {"schema": record(a={"const": 1}, b={"type": "null"})}
    assert texts(rig(), "json_schema", {"beam_width": 8}, **args) == ['{"a": 1, "b": null}']
    bias = dict.fromkeys((rig().vocabulary.spell(space, "")[0] for space in " \t\r\n"), -20.0)
    params = {"beam_width": 8, "logit_bias": bias}
    styles = texts(rig(), "json_schema", params, **args, flexible_whitespace=True)
    assert len(styles) > 1
    assert all(json.loads(text) == {"a": 1, "b": None} for text in styles)


@pytest.mark.parametrize("params", SEARCHES)
def test_ids_beyond_the_tokenizer_are_masked_too(tiny, params):
    engine = Rig(tiny(vocab_size=400))
    known = len(engine.vocabulary.tokenizer)
    params = params | {"logit_bias": dict.fromkeys(range(known, 400), 10.0), "max_tokens": 12}
    assert engine.generate(PROMPT, **params).outputs[0].token_ids[0] >= known
    chain = [processor("regex", pattern=".{1,2}")]
    for output in engine.generate(PROMPT, logits_processors=chain, **params).outputs:
        assert max(output.token_ids) < known


def test_an_output_that_is_cut_off_ranks_after_the_complete_ones(rig):
    chain = [processor("regex", pattern="1|2{9}")]
    result = rig().generate(
        PROMPT, beam_width=4, max_tokens=5, length_penalty=5, logits_processors=chain
    )
    assert [(o.text, o.finish_reason) for o in result.outputs] == [
        ("1", "stop"),
        ("22222", "length"),
    ]
    assert result.outputs[0].score < result.outputs[1].score
    assert result.proven == 1


@pytest.mark.parametrize("params", SEARCHES)
def test_a_stop_string_ends_only_an_output_that_is_legal_without_it(rig, params):
    params = params | {"stop": "!", "logit_bias": {rig().vocabulary.spell("!", "")[0]: 30}}
    assert set(texts(rig(), "regex", params, pattern="1(!2|3)(!4)?")) == {"13"}


@pytest.mark.parametrize("params", SEARCHES)
def test_min_tokens_that_no_output_can_reach_is_named(rig, params):
    with pytest.raises(NoLegalOutput, match="json_schema and min_tokens 20"):
        texts(rig(), "json_schema", params | {"min_tokens": 20}, schema={"type": "boolean"})


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("regex", {"pattern": "(a"}, "unclosed group"),
        ("regex", {"pattern": "x[a-z"}, r"(?<=: )unclosed character class, at character 2 of"),
        ("grammar", {"lark": 'start: a\na: "a" absent'}, "line 2, column 4: .*absent"),
        ("grammar", {"lark": 'start: a\na: %json {"maxlength": 1}'}, "a: maxlength is no keyword"),
        (
            "grammar",
            {"lark": 'start: "(" start ")" | ("a" | "abq") "bQ"'},
            """'"bQ"' cannot always follow '"a"'.* more of '"abq"'""",
        ),
        ("regex", {"pattern": "a(?=b)"}, "look-around"),
        ("json_schema", {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ("json_schema", {"schema": {"type": "thing"}}, "thing"),
        ("json_schema", {"schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ("grammar", {"lark": "start: absent"}, "absent"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(rig, name, args, message):
    with pytest.raises(InvalidRequest, match=f"^{name}: .*{message}"):
        texts(rig(), name, {}, **args)

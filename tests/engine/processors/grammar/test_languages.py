"""Generated schemas and grammars, against validators and brute force.

A constraint must allow nothing else than its language. Unless it is refused or says that it is
narrowed, it must allow all of it. Its masks are walked here without a model.
"""

import json
import random
import re
from decimal import Decimal
from itertools import permutations, product

import jsonschema
import jsonschema_rs
import numpy as np
import pytest

from hornbeam.engine.errors import InvalidRequest
from hornbeam.engine.processors.base import Plan, Setting
from hornbeam.engine.processors.grammar.constraints import Grammar, JsonSchema
from hornbeam.engine.processors.grammar.schema_formats import FORMATS
from hornbeam.engine.processors.mask import Mask
from hornbeam.engine.tokenizer.output_start import OutputStart
from tests.tiny import EOS

ROUNDS = 150


@pytest.fixture(scope="module")
def setting(rig):
    none = np.empty(0, np.int64)
    return Setting(0, rig().vocabulary, none, np.array([EOS]), OutputStart(), None)


def legal_tokens(constraint, states, size):
    constraint.restrict(states, mask := Mask(1, size))
    return np.flatnonzero(np.unpackbits(mask.words.view(np.uint8), bitorder="little")[:size])


def walk(constraint, vocabulary, chance, favourites):
    """A random finished output, or None. Its favourite characters make keys and digits repeat."""
    states, text = constraint.initial(Plan(400, True)), b""
    weights = np.array([400 if piece in favourites else 1 for piece in vocabulary.pieces])
    weights[EOS] = 100
    for _ in range(400):
        if not len(legal := legal_tokens(constraint, states, vocabulary.size)):
            return None
        [token] = chance.choices(legal, weights[legal])
        if token == EOS:
            return text.decode()
        states, text = (
            constraint.advance(states, np.array([token])),
            text + vocabulary.pieces[token],
        )
    return None


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def assert_outputs_are_valid(constraint, schema, vocabulary, chance, walks):
    """Returns how many were finished."""
    checker = jsonschema.Draft202012Validator
    validator, finished = checker(schema, format_checker=checker.FORMAT_CHECKER), 0
    for _ in range(walks):
        some = chance.choice([b'"a,}]', b'"\\u0061,}', b'9."]}', b'02-"]},', b'xn-.@"', b'06:"'])
        if text := walk(constraint, vocabulary, chance, {bytes([byte]) for byte in some}):
            value = json.loads(text, object_pairs_hook=without_repeats)
            assert validator.is_valid(value), (schema, text)
            if isinstance(value, str):  # It knows more formats.
                assert jsonschema_rs.is_valid(schema, value, validate_formats=True), (schema, text)
            finished += 1
    return finished


NUMBERS = [-3, -0.35, -0.3, 0, 0.125, 0.3, 0.35, 1, 1.5, 2, 10, 12]
STRINGS = ["", "a", "b", "ab", "1", "é\n", '"', "2024-02-29", "2023-02-29"]
SCALARS = [None, True, False, *NUMBERS, *STRINGS]
FEW = [None, 1, 0.3, "a", [], {}]
VALUES = [
    *SCALARS,
    *(list(row) for size in range(3) for row in product(FEW, repeat=size)),
    *(
        dict(zip(keys, row, strict=True))
        for keys in ["", "a", "b", "\n", "ab", "ac", "abc"]
        for row in product(FEW[: 6 - len(keys)], repeat=len(keys))
    ),
]


def random_schema(chance, depth=2):
    def inner():
        return random_schema(chance, depth - 1) if depth else chance.choice([True, {"const": 1}])

    def some(**choices):
        return {name: make() for name, make in choices.items() if chance.random() < 0.35}

    def one_of(values):
        return lambda: chance.choice(values)

    def keys():
        return chance.sample("ab\n", chance.randrange(3))

    number, count = one_of(NUMBERS), one_of([0, 1, 2])
    kind = chance.choice(["number", "integer", "string", "array", "object", "enum", "branches"])
    if kind == "enum":
        return {"enum": chance.sample(VALUES[:40], 3)}
    if kind == "branches":
        return {chance.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]}
    if kind == "string":
        pattern = one_of(["a", "^a", r"^\d", "^[ab]*$", "b$|^1"])
        rules = some(minLength=count, maxLength=count, pattern=pattern, format=one_of(["date"]))
    elif kind == "array":
        rules = some(items=inner, minItems=count, maxItems=count, prefixItems=lambda: [inner()])
        rules |= some(uniqueItems=one_of([False, False, True]))
    elif kind == "object":
        rules = some(properties=lambda: {key: inner() for key in keys()}, required=keys)
        rules |= some(additionalProperties=one_of([False, inner()]), minProperties=count)
        rules |= some(patternProperties=lambda: {"^[ac]": inner()})
    else:
        rules = some(minimum=number, maximum=number, exclusiveMinimum=number)
        rules |= some(exclusiveMaximum=number, multipleOf=one_of([2, 3]))
    return {"type": kind} | rules


def spellings(value):
    """With the keys in any order. No value of `VALUES` has keys further in."""
    orders = map(dict, permutations(value.items())) if isinstance(value, dict) else [value]
    return [json.dumps(order, ensure_ascii=False).encode() for order in orders]


def test_a_schema_allows_its_values_and_no_others(setting):
    chance, whole, finished = random.Random(0), 0, 0
    for _ in range(ROUNDS):
        schema = random_schema(chance)
        try:
            constraint = JsonSchema(setting, schema)
        except InvalidRequest:
            continue
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        for value in VALUES:
            is_allowed = any(map(constraint.accepts, spellings(value)))
            if is_allowed or not constraint.is_narrowed:
                assert is_allowed == validator.is_valid(value), (schema, value)
        whole += not constraint.is_narrowed
        finished += assert_outputs_are_valid(constraint, schema, setting.vocabulary, chance, 6)
    assert whole > ROUNDS / 2
    assert finished > ROUNDS * 2


@pytest.mark.parametrize("name", FORMATS)
def test_every_output_has_its_format(setting, name):
    schema = {"type": "string", "format": name}
    constraint, chance = JsonSchema(setting, schema), random.Random(0)
    assert assert_outputs_are_valid(constraint, schema, setting.vocabulary, chance, ROUNDS // 10)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"format": "date"}, ['"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        ({"format": "date-time"}, ['"2024-02-29T23:59:59Z"'], ['"2024-01-01T12:00:60Z"']),
        ({"format": "int32"}, [-(2**31), 2**31 - 1], [2**31, 99999999999]),
        ({"format": "int64"}, [-(2**62), 2**62], [2**63]),
        ({"maximum": 2**53 + 1025}, [2**53], [2**53 + 1026]),
        ({"exclusiveMaximum": 1}, [0.9, 0.999999999999999], [Decimal("0." + "9" * 17)]),
        ({"minimum": -0.3, "exclusiveMaximum": 0}, [-0.001], [Decimal("-0"), -0.0]),
        ({"minimum": 0, "maximum": 0.35}, [0.3, 0.35], [0.351]),
        ({"maximum": 0.12499999999999999}, [0.124], [0.125]),
        ({"exclusiveMinimum": 0, "maximum": 0.3}, [0.001], [0, 0.0]),
        ({"enum": [10**18]}, [10**18], [10**18 + 1]),
    ],
)
def test_the_edges_of_formats_and_ranges(setting, schema, allowed, refused):
    accepts = JsonSchema(setting, schema).accepts
    assert [v for v in allowed + refused if accepts(str(v).encode())] == allowed


@pytest.mark.parametrize(
    ("text", "is_legal"),
    [
        (r'{"\u0061": "x"}', False),
        (r'{"a\u000a": 1}', False),
        (r'{"\/": 1}', False),
        (r'{"b": 1, "b": 1}', False),
        (r'{"b": {"c": "\"", "": [], "": 1}}', False),
        (r'{"\\u0061\u0001\n": "\u000a"}', True),
        (r'{"b": {"b": "b"}, "c": [{"c": 1}, "c", "c"], "bb": "\", \"b\\", "": 1}', True),
    ],
)
def test_keys_neither_repeat_nor_hide_in_escapes(setting, text, is_legal):
    constraint, vocabulary = (
        JsonSchema(setting, {"properties": {"a": {"type": "integer"}}}),
        setting.vocabulary,
    )
    states, legal = constraint.initial(Plan(400, True)), True
    for token in [*vocabulary.spell_exactly(text), EOS]:
        if (
            not (legal := token in legal_tokens(constraint, states, vocabulary.size))
            or token == EOS
        ):
            break
        states = constraint.advance(states, np.array([token]))
    assert legal == is_legal


LONGEST = 5
TEXTS = ["".join(letters) for size in range(LONGEST + 1) for letters in product("abé", repeat=size)]
LEXEMES = {f'"{text}"': text for text in ["a", "b", "é", "ab", "aba", "bé", "éa"]}
LEXEMES |= {f"/{pattern}/": pattern for pattern in ["a+", "b*", "[ab]é?", "é+b"]} | {"AB": "a+b"}
MATCHES = {name: {t for t in TEXTS if re.fullmatch(p, t)} for name, p in LEXEMES.items()}


def joined(left, right):
    return {a + b for a in left for b in right if len(a) + len(b) <= LONGEST}


def random_expression(chance, depth):
    """In Lark, and as a function from the rules' texts to its own."""
    kind = chance.choice("|  ?*+[" if depth else "llllr")
    if kind in "lr":
        name = chance.choice([*LEXEMES] if kind == "l" else ["start", "other"])
        return name, lambda rules: (MATCHES | rules)[name]
    (a, first), (b, second) = (random_expression(chance, chance.randrange(depth)) for _ in "ab")

    def repeated(rules):
        found = once = first(rules)
        for _ in range(LONGEST):
            found = found | joined(found, once)
        return found

    return {
        "|": (f"({a} | {b})", lambda rules: first(rules) | second(rules)),
        " ": (f"{a} {b}", lambda rules: joined(first(rules), second(rules))),
        "?": (f"({a})?", lambda rules: first(rules) | {""}),
        "[": (f"[{a}] {b}", lambda rules: joined(first(rules) | {""}, second(rules))),
        "*": (f"({a})*", lambda rules: repeated(rules) | {""}),
        "+": (f"({a})+", repeated),
    }[kind]


def test_a_grammar_allows_its_texts_and_no_others(setting):
    chance, whole = random.Random(0), 0
    for _ in range(ROUNDS):
        rules = {name: [random_expression(chance, 2) for _ in "ab"] for name in ("start", "other")}
        lines = [f"{name}: {a}  # or\n  | {b}" for name, ((a, _), (b, _)) in rules.items()]
        lark = "\n".join([*lines, 'AB: "a"+ "b"'])
        texts, before = dict.fromkeys(rules, frozenset()), None
        while texts != before:
            before, texts = texts, {n: a(texts) | b(texts) for n, ((_, a), (_, b)) in rules.items()}
        try:
            constraint = Grammar(setting, lark)
        except InvalidRequest as error:
            assert "cannot always follow" in error.message or not texts["start"], lark
            continue
        allowed = {text for text in TEXTS if constraint.accepts(text.encode())}
        assert allowed <= texts["start"], lark
        assert constraint.is_narrowed or allowed == texts["start"], lark
        whole += not constraint.is_narrowed
    assert whole > ROUNDS / 2


ARITHMETIC = """
?start: term (("+" | "-") term)*
term: NUMBER | NAME | "(" start ")" -> group
NUMBER: /-?[0-9]+/
%import common.CNAME -> NAME
"""


@pytest.mark.parametrize(
    ("lark", "text", "is_narrowed"),
    [
        (ARITHMETIC, "(x1--2)+3", False),
        ('start: "「" (/[一-龥]+/ "。" | start) "」"', "「北京。」", False),
        ('start: /a+/ "ab"', "aaab", False),
        ('start: "<" /[a-z]+/ ">" (/[^<]+/ | start)* "</" /[a-z]+/ ">"', "<a>b<c></c></a>", True),
        (ARITHMETIC + '%ignore " "', "1 + 2", True),
        ('start: (/[a-z]+/ | "(" start ")")+', "ab(c)d", True),
        ('start: "= " %json {"type": "boolean"}', "= true", True),
    ],
)
def test_usual_recursive_grammars_are_served(setting, lark, text, is_narrowed):
    constraint = Grammar(setting, lark)
    assert (constraint.accepts(text.encode()), constraint.is_narrowed) == (True, is_narrowed)

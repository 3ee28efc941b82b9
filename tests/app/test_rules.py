"""`softmax_over`, `max_per` and `baseline` over HTTP and in each command."""

import json
import math
import random
from statistics import fmean, stdev

import pytest

from tests.app.commands import ENGINE, hornbeam
from tests.engine.search.rank.brute_force import capped, true_ranking

RANDOM = random.Random(0)
TOKENS = [[a, b] for a in range(10, 16) for b in range(20, 20 + a % 4 + 1)]
ENTRIES = [
    {"id": str(at), "token_ids": tokens, "attributes": {"kind": "xyz"[at % 3]}}
    for at, tokens in enumerate(TOKENS)
]
PROMPTS = [[RANDOM.randrange(3, 300) for _ in range(4)] for _ in range(12)]
LABELS, TEXTS = ["yes", "no", "maybe so"], ["7 days", "It is", "<b>"]
LABEL_FLAGS = [flag for label in LABELS for flag in ("--candidates", label)]


def truth(model, prompt, rule="vocabulary", baseline=()):
    def rank(prompt):
        return true_ranking(model, prompt, ENTRIES, "none", softmax_over=rule)[0]

    after = [{t.entry: t.logprob for t in rank(typical)} for typical in baseline] or [{}]
    lifted = [
        t._replace(score=t.score - fmean(a.get(t.entry, 0) for a in after)) for t in rank(prompt)
    ]
    return sorted(lifted, key=lambda t: -t.score)


def scores(response):
    return {result["entry"]: result["score"] for result in response["results"]}


def near(expected):
    by_entry = expected if isinstance(expected, dict) else {t.entry: t.score for t in expected}
    return pytest.approx(by_entry, abs=1e-4)


@pytest.fixture
def run(model, tmp_path):
    """Runs `batch` or `eval` on these lines, with ENTRIES as the catalog."""
    (catalog := tmp_path / "items.json").write_text(json.dumps(ENTRIES))

    def run(command, lines, *flags, name="in.jsonl"):
        rows = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (source := tmp_path / name).write_text("\n".join(rows))
        files = [source, out := tmp_path / "out.jsonl"][: 1 + (command == "batch")]
        items = [] if "--candidates" in flags else ["--catalog", f"a={catalog}", "--rank", "a"]
        done = hornbeam(command, model, *files, *items, *flags, *ENGINE)
        return done, list(map(json.loads, out.read_text().splitlines())) if out.exists() else []

    return run


def test_a_request_takes_all_three_at_once(http, model):
    rules = {"softmax_over": "level", "max_per": {"kind": 2}, "baseline": PROMPTS[1:4]}
    response = http.post("/rank", json={"prompt": PROMPTS[0], "candidates": ENTRIES} | rules).json()
    whole = truth(model, PROMPTS[0], "level", PROMPTS[1:4])
    assert scores(response) == near(capped(whole, rules["max_per"]))
    assert response["proven"] == 6
    share = math.exp(whole[0].score) / sum(math.exp(t.score) for t in whole)
    assert response["results"][0]["probability"] == pytest.approx(share, rel=1e-3)
    assert "hornbeam_baseline_bytes 0.0" not in http.get("/metrics").text


def test_chats_and_their_baseline_are_rendered_alike(http, model):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]

    def rank(**body):
        return scores(http.post("/rank", json={"candidates": LABELS} | body).json())

    own, *others = (rank(messages=chat) for chat in chats)
    expected = {label: own[label] - fmean(other[label] for other in others) for label in LABELS}
    assert rank(messages=chats[0], baseline=chats[1:]) == near(expected)
    flags = ["--chat", "--baseline", TEXTS[1], "--baseline", TEXTS[2], "--json"]
    done = hornbeam("rank", model, TEXTS[0], *LABEL_FLAGS, *flags, *ENGINE)
    assert scores(json.loads(done.out)) == near(expected)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"softmax_over": "all"}, "softmax_over", "'level'"),
        ({"max_per": {"kind": "2"}}, "max_per", '{"brand": 2}'),
        ({"max_per": {"colour": 2}}, "max_per", "which no entry has"),
        ({"baseline": "It is"}, "baseline", "list"),
        ({"baseline": ["a", 7]}, "baseline[1]", "text, a list of token ids or a list of messages"),
        ({"baseline": ["a", ""]}, "baseline", "empty"),
        ({"baseline": [[]]}, "baseline", "empty"),
        ({"baseline": [[10**6]]}, "baseline", "1000000"),
    ],
)
def test_a_bad_rule_gets_400_with_its_name(http, fields, param, says):
    response = http.post("/rank", json={"prompt": "a", "candidates": ENTRIES} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], says in error["message"]) == (400, param, True)


@pytest.mark.parametrize("field", ["softmax_over", "max_per", "baseline"])
def test_generate_says_where_a_rule_belongs(http, field):
    error = http.post("/generate", json={"prompt": "a", field: "level"}).json()["error"]
    where = "catalog processor" if field == "softmax_over" else "/rank"
    assert (error["param"], where in error["message"]) == (field, True)


def test_a_batch_is_calibrated_by_its_good_prompts_alone(run, model):
    lines = [{"prompt": prompt} for prompt in PROMPTS[:5]]
    own = {"prompt": PROMPTS[5], "baseline": PROMPTS[6:8]}
    flags = ["--calibrate", "--softmax-over", "catalog", "--max-per", '{"kind": 1}']
    done, answers = run("batch", [*lines, own, {"prompt": [7] * 600}, "{oops"], *flags)
    assert "6 answered, 2 failed" in done.err
    for prompt, answer in zip(PROMPTS[:6], answers, strict=False):
        baseline = own["baseline"] if prompt == own["prompt"] else PROMPTS[:6]
        assert scores(answer) == near(
            capped(truth(model, prompt, "catalog", baseline), {"kind": 1})
        )


def test_a_prompt_that_only_its_own_line_can_rank_fails_no_other(run, model):
    lines = [{"prompt": prompt} for prompt in PROMPTS[:2]]
    done, answers = run(
        "batch", [*lines, {"prompt": [7] * 600, "truncate_prompt_tokens": 9}], "--calibrate"
    )
    assert "3 answered" in done.err
    assert scores(answers[0]) == near(truth(model, PROMPTS[0], baseline=PROMPTS[:2])[:10])


def test_one_prompt_cannot_calibrate_itself(run):
    done, _ = run("batch", [{"prompt": PROMPTS[0]}] * 2, "--calibrate")
    assert (done.status, "two different prompts" in done.err) == (1, True)


def test_a_column_called_baseline_is_a_field_only_if_it_holds_lists(run, http):
    body = {"prompt": "Well", "candidates": LABELS}
    for cell, fields in ("an answer", {}), ('"[""N/A""]"', {"baseline": ["N/A"]}):
        _, [answer] = run("batch", ["text,baseline", f"Well,{cell}"], *LABEL_FLAGS, name="in.csv")
        assert scores(answer) == near(scores(http.post("/rank", json=body | fields).json()))


def test_the_sample_of_a_long_file_is_the_same_every_time(run, model, monkeypatch):
    monkeypatch.setattr("hornbeam.app.calibration._PROMPTS", 3)
    lines = [{"prompt": prompt} for prompt in PROMPTS]
    first, second = (run("batch", lines, "--calibrate")[1][0] for _ in range(2))
    assert scores(first) == near(scores(second))
    assert scores(first) != near(truth(model, PROMPTS[0], baseline=PROMPTS)[:10])


@pytest.mark.parametrize(
    ("name", "lines", "template"),
    [("in.txt", ["Well"], "Say {}:"), ("in.csv", ["id,body", "1,Well"], "Say {body}:")],
)
def test_the_template_frames_a_baselines_texts_too(run, http, name, lines, template):
    flags = [*LABEL_FLAGS, "--template", template, "--baseline", "[MASK]"]
    _, [answer] = run("batch", lines, *flags, name=name)
    body = {"prompt": "Say Well:", "candidates": LABELS, "baseline": ["Say [MASK]:"]}
    assert scores(answer) == near(scores(http.post("/rank", json=body).json()))


def test_eval_gives_each_other_rule_its_paired_difference(run, model):
    expected, caps = [str(at % len(ENTRIES)) for at in range(len(PROMPTS))], {"kind": 2}
    cases = [{"prompt": p, "expected": e} for p, e in zip(PROMPTS, expected, strict=True)]
    flags = ["--softmax-over", "level,catalog", "--softmax-over", "vocabulary", "--calibrate"]
    flags += ["--max-per", json.dumps(caps), "--k", "5"]
    printed = json.loads(run("eval", cases, *flags, "--json")[0].out)

    def reciprocal_ranks(rule="level", baseline=PROMPTS, caps=caps):
        lists = [
            [t.entry for t in capped(truth(model, p, rule, baseline), caps)[:5]] for p in PROMPTS
        ]
        pairs = zip(lists, expected, strict=True)
        return [1 / (found.index(entry) + 1) if entry in found else 0 for found, entry in pairs]

    first = reciprocal_ranks()
    assert printed["searches"][0]["mrr"] == pytest.approx(fmean(first))
    others = {rule: reciprocal_ranks(rule) for rule in ("catalog", "vocabulary")}
    others |= {
        "no baseline": reciprocal_ranks(baseline=()),
        "no max_per": reciprocal_ranks(caps={}),
    }
    assert [comparison["rule"] for comparison in printed["comparisons"]] == list(others)
    for comparison, values in zip(printed["comparisons"], others.values(), strict=True):
        gains = [value - reference for value, reference in zip(values, first, strict=True)]
        mean, margin = fmean(gains), 1.96 * stdev(gains) / math.sqrt(len(gains))
        assert comparison["search"]["mrr"] == pytest.approx(fmean(values))
        assert comparison["mrr"]["mean"] == pytest.approx(mean)
        assert comparison["mrr"]["interval"] == pytest.approx(
            [mean - margin, mean + margin], abs=1e-4
        )
    assert f"{mean - margin:+.3f}"[:-1] in run("eval", cases, *flags)[0].out


def test_beams_in_eval_follow_the_rule(run):
    cases = [{"prompt": prompt, "expected": "0"} for prompt in PROMPTS]
    done, _ = run(
        "eval", cases, "--softmax-over", "catalog", "--widths", "20", "--k", "3", "--json"
    )
    assert json.loads(done.out)["searches"][1]["agreement"] == 1


@pytest.mark.parametrize(
    ("command", "flags", "says"),
    [
        ("eval", ["--softmax-over", "level,levels"], "'levels' is none"),
        ("eval", ["--softmax-over", "vocabulary,catalog"], "line 1: it has its own softmax_over"),
        ("eval", ["--calibrate", "--widths", "4"], "--calibrate cannot be used with --widths"),
        ("eval", ["--max-per", '{"kind": 1}', "--widths", "4"], "takes no max_per"),
        ("eval", ["--baseline", "a", "--widths", "4"], "takes no baseline"),
        ("batch", ["--calibrate", "--baseline", "a"], "cannot be used with --baseline"),
        ("batch", ["--calibrate", "--length-penalty", "1"], "cannot be used with --length-penalty"),
    ],
)
def test_flags_that_have_no_meaning_together_are_refused(run, command, flags, says):
    done, _ = run(command, [{"prompt": "a", "expected": "0", "softmax_over": "level"}], *flags)
    assert (done.status, says in done.err) == (1, True)


def test_a_batch_without_rankings_cannot_be_calibrated(tmp_path):
    (source := tmp_path / "in.txt").write_text("a")
    done = hornbeam("batch", "missing", source, tmp_path / "out.txt", "--calibrate")
    assert (done.status, "--calibrate is for rankings" in done.err) == (1, True)

"""A catalog's true ranking: transformers scores every entry, with no search."""

import math
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

from tests.engine.oracles import network, plain_logits


class Truth(NamedTuple):
    entry: object
    token_ids: list[int]
    logprob: float
    score: float
    source: dict  # the id's likeliest entry


@cache
def closers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return {token for token, text in enumerate(texts) if text.startswith(tuple("\n\r.,;:!?"))}


def support(sequences, prefix, rule, enders):
    """The tokens that a softmax is over after `prefix`, under "level" or "catalog"."""
    depth = len(prefix)
    alike = [s for s in sequences if rule == "level" or tuple(s[:depth]) == tuple(prefix)]
    tokens = {s[depth] for s in alike if len(s) > depth}
    return sorted(tokens | set(enders if any(len(s) == depth for s in alike) else ()))


def confined(logits, tokens):
    """The log-softmax of a row over `tokens`."""
    logprobs = torch.full_like(logits, -math.inf)
    logprobs[tokens] = logits[tokens].log_softmax(0)
    return logprobs


def score_entries(name, prompt, sequences, end, softmax_over="vocabulary"):
    """Each distinct sequence of tokens, with its output's tokens and its log-probability."""
    config, sequences = network(name).generation_config, sorted(set(map(tuple, sequences)))
    first = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
    ends, longest = np.ravel(config.eos_token_id).tolist(), max(map(len, sequences))
    padded = [[*first, *tokens, *[0] * (longest - len(tokens))] for tokens in sequences]
    logprobs = plain_logits(name, prompt, padded)[:, len(first) :].log_softmax(2)
    scored = {}
    for tokens, rows in zip(sequences, logprobs, strict=True):
        size, output = len(tokens), [*first, *tokens]
        if softmax_over != "vocabulary":
            enders = [] if end == "none" else ends if end == "eos" else [*ends, *closers(name)]
            supports = (
                support(sequences, tokens[:n], softmax_over, enders) for n in range(size + 1)
            )
            rows = torch.stack(list(map(confined, rows, supports)))
        total = float(rows[range(size), tokens].sum())
        if end == "eos":
            total += float(rows[size, ends].logsumexp(0))
            output.append(ends[rows[size, ends].argmax()])
        elif end == "boundary":
            going_on = {s[size] for s in sequences if len(s) > size and s[:size] == tokens}
            total += float(rows[size, [*{*ends, *closers(name) - going_on}]].logsumexp(0))
        scored[tokens] = output, total
    return scored


def true_ranking(
    name, prompt, entries, end, length_penalty=0.0, legal=None, softmax_over="vocabulary"
):
    """Every id, best first, and the probability of giving any. `legal` are some of `entries`."""
    scored = score_entries(name, prompt, [e["token_ids"] for e in entries], end, softmax_over)
    spellings = defaultdict(dict)
    for entry in entries if legal is None else legal:
        tokens = tuple(entry["token_ids"])
        spellings[entry["id"]].setdefault(tokens, (*scored[tokens], entry))
    ranking = []
    for id, ways in spellings.items():
        output, _, source = max(map(ways.get, sorted(ways)), key=lambda way: way[1])
        logprob = float(np.logaddexp.reduce([way[1] for way in ways.values()]))
        ranking.append(Truth(id, output, logprob, logprob / len(output) ** length_penalty, source))

    given = {tokens for ways in spellings.values() for tokens in ways}
    if end == "none":  # Whoever writes the longer entry has written the shorter one too.
        given = {t for t in given if not any(t[:size] in given for size in range(len(t)))}
    mass = sum(math.exp(scored[tokens][1]) for tokens in given)
    return sorted(ranking, key=lambda truth: -truth.score), mass


def capped(ranking, max_per):
    """Walks a whole ranking from the top, and passes over each id that would exceed a cap."""
    counts, kept = Counter(), []
    for truth in ranking:
        values = set()
        for name in max_per:
            value = truth.source.get("attributes", {}).get(name)
            items = [] if value is None else value if isinstance(value, list) else [value]
            values |= {(name, item) for item in items}
        if all(counts[value] < max_per[value[0]] for value in values):
            counts.update(values)
            kept.append(truth)
    return kept

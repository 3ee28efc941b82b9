"""A catalog's true ranking: transformers scores every entry, with no search."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

from tests.engine.oracles import network, plain_logits


class Truth(NamedTuple):
    entry: object
    token_ids: list[int]
    logprob: float
    score: float


@cache
def closers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return {token for token, text in enumerate(texts) if text.startswith(tuple("\n\r.,;:!?"))}


def score_entries(name, prompt, sequences, end):
    """Each distinct sequence of tokens, with its output's tokens and its log-probability."""
    config, sequences = network(name).generation_config, sorted(set(map(tuple, sequences)))
    first = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
    ends, longest = np.ravel(config.eos_token_id).tolist(), max(map(len, sequences))
    padded = [[*first, *tokens, *[0] * (longest - len(tokens))] for tokens in sequences]
    logprobs = plain_logits(name, prompt, padded)[:, len(first) :].log_softmax(2)
    scored = {}
    for tokens, rows in zip(sequences, logprobs, strict=True):
        size, output = len(tokens), [*first, *tokens]
        total = float(rows[range(size), tokens].sum())
        if end == "eos":
            total += float(rows[size, ends].logsumexp(0))
            output.append(ends[rows[size, ends].argmax()])
        elif end == "boundary":
            going_on = {s[size] for s in sequences if len(s) > size and s[:size] == tokens}
            total += float(rows[size, [*{*ends, *closers(name) - going_on}]].logsumexp(0))
        scored[tokens] = output, total
    return scored


def true_ranking(name, prompt, entries, end, length_penalty=0.0, legal=None):
    """Every id, best first, and the probability of giving any. `legal` are some of `entries`."""
    scored = score_entries(name, prompt, [entry["token_ids"] for entry in entries], end)
    spellings = defaultdict(dict)
    for entry in entries if legal is None else legal:
        spellings[entry["id"]][tuple(entry["token_ids"])] = scored[tuple(entry["token_ids"])]
    ranking = []
    for id, ways in spellings.items():
        output, _ = max(ways.values(), key=lambda way: way[1])
        logprob = float(np.logaddexp.reduce([total for _, total in ways.values()]))
        ranking.append(Truth(id, output, logprob, logprob / len(output) ** length_penalty))

    given = {tokens for ways in spellings.values() for tokens in ways}
    if end == "none":  # Whoever writes the longer entry has written the shorter one too.
        given = {t for t in given if not any(t[:size] in given for size in range(len(t)))}
    mass = sum(math.exp(scored[tokens][1]) for tokens in given)
    return sorted(ranking, key=lambda truth: -truth.score), mass

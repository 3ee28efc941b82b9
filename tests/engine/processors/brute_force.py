"""A catalog's true ranking: transformers scores every entry, with no search."""

from hypothesis import strategies as st

from tests.engine.oracles import Expected, network, plain_logits
from tests.tiny import EOS

PROMPT = list(range(40, 47))
# Few tokens, so that entries share beginnings and often begin one another.
ENTRIES = st.lists(st.integers(10, 13), min_size=1, max_size=4)
PENALTIES = st.sampled_from([1.0, 0.0, -1.0, 2.0, 0.6, -0.3])


def catalogs(least=1, most=12):
    return st.lists(ENTRIES, min_size=least, max_size=most, unique_by=tuple)


def rank(name, prompt, entries, end="eos", length_penalty=0.0, renormalize=False, end_token=EOS):
    """`entries` are token ids."""
    config = network(name).generation_config
    first = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
    outputs = [first + entry + [end_token] * (end == "eos") for entry in entries]
    longest = max(map(len, outputs))
    logits = plain_logits(
        name, prompt, [tokens + [0] * (longest - len(tokens)) for tokens in outputs]
    )

    def score(tokens, rows):
        total = 0.0
        for at in range(len(first), len(tokens)):  # A forced token costs nothing.
            rivals = {o[at] for o in outputs if len(o) > at and o[:at] == tokens[:at]}
            among = rows[at, list(rivals)] if renormalize else rows[at]
            total += float(rows[at, tokens[at]] - among.logsumexp(0))
        return Expected(tokens, total / len(tokens) ** length_penalty)

    return sorted(map(score, outputs, logits), key=lambda e: -e.score)

"""Where expected values come from: transformers, and a search that is too plain to be wrong."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from hornbeam.engine import HornbeamError
from tests.tiny import EOS

_TOKEN_IDS = ("eos", "bos", "pad", "decoder_start", "forced_bos", "forced_eos")


class Expected(NamedTuple):
    token_ids: list[int]
    score: float


@cache
def network(name, dtype=torch.float32):
    """transformers' own model. Of its generation config, it keeps only the token ids."""
    has_encoder = AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    fields = [f"{kind}_token_id" for kind in _TOKEN_IDS]
    ids = {field: getattr(model.generation_config, field) for field in fields}
    model.generation_config = GenerationConfig(**ids)
    return model.requires_grad_(False)


_BEAMS = {}


def transformers_beams(*arguments, **settings):
    """Most are asked for twice, with the kernel and without, so the answers are kept."""
    if (key := repr((arguments, settings))) not in _BEAMS:
        _BEAMS[key] = generate_beams(*arguments, **settings)
    return _BEAMS[key]


def generate_beams(name, prompt, beam_width, max_tokens, **settings):
    found = network(name).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        num_beams=beam_width,
        num_return_sequences=beam_width,
        max_new_tokens=max_tokens,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    start = 1 if network(name).config.is_encoder_decoder else len(prompt)
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    rows = zip(found.sequences.tolist(), lengths, found.sequences_scores.tolist(), strict=True)
    return [Expected(row[start : start + length], score) for row, length, score in rows]


def transformers_greedy(name, prompt, max_tokens, **settings):
    mask = torch.ones(1, len(prompt), dtype=torch.long)
    found = network(name).generate(
        torch.tensor([prompt]), attention_mask=mask, max_new_tokens=max_tokens, **settings
    )
    return found[0, 1 if network(name).config.is_encoder_decoder else len(prompt) :].tolist()


def plain_logits(name, prompt, outputs):
    """[outputs, length + 1, vocab]: before each token of outputs of one length, and after."""
    model, prompts = network(name), torch.tensor([prompt] * len(outputs))
    outputs = torch.tensor(outputs, dtype=torch.long)
    if model.config.is_encoder_decoder:
        starts = torch.full((len(outputs), 1), model.generation_config.decoder_start_token_id)
        logits = model(prompts, decoder_input_ids=torch.cat([starts, outputs], 1)).logits
    else:
        logits = model(torch.cat([prompts, outputs], 1)).logits[:, len(prompt) - 1 :]
    return logits.double()


def own_logprobs(name, prompt, output):
    """[tokens, vocab]: the model's own values at each position of one output."""
    return plain_logits(name, prompt, [output])[0, :-1].log_softmax(1)


def slow_search(
    name,
    prompt,
    widths,
    max_tokens,
    *,
    length_penalty=1.0,
    early_stopping=False,
    groups=1,
    diversity_penalty=0.0,
    values=lambda tokens, logits: logits.log_softmax(0),
    ends=lambda tokens: tokens[-1] == EOS,
):
    """Beam search over lists, with no cache and a full sort. `widths` are each group's own."""
    live = [[([], 0.0)] for _ in range(groups)]
    finished = [[] for _ in range(groups)]
    for length in range(1, max_tokens + 1):
        width, taken = widths[min(length, len(widths)) - 1], Counter()
        for beams, pool in zip(live, finished, strict=True):
            if not beams:
                continue
            rows = plain_logits(name, prompt, [tokens for tokens, _ in beams])[:, -1]
            candidates = [
                ([*tokens, token], total + value)
                for (tokens, total), row in zip(beams, rows, strict=True)
                for token, value in enumerate(values(tokens, row).tolist())
                if value > -math.inf
            ]
            candidates.sort(key=lambda c: diversity_penalty * taken[c[0][-1]] - c[1])
            beams.clear()
            for rank, (tokens, total) in enumerate(candidates):
                if rank < width and (ends(tokens) or length == max_tokens):
                    pool.append(Expected(tokens, total / length**length_penalty))
                if rank < width if length == max_tokens else len(beams) < width:
                    beams += [] if ends(tokens) else [(tokens, total)]
                else:
                    break
            taken.update(tokens[-1] for tokens, _ in beams)
            pool[:] = sorted(pool, key=lambda found: -found.score)[: widths[-1]]
            if beams and len(pool) == widths[-1]:
                horizon = max_tokens if early_stopping == "never" and length_penalty > 0 else length
                upper_bound = max(total for _, total in beams) / horizon**length_penalty
                if early_stopping is True or upper_bound <= pool[-1].score:
                    beams.clear()
    distinct = {tuple(found.token_ids): found for pool in finished for found in pool}
    return sorted(distinct.values(), key=lambda found: -found.score)


def assert_ranked_as(outputs, expected, tolerance=1e-4):
    """The same outputs and scores. Only those that tie within the tolerance may swap places."""
    close = {"abs": tolerance, "rel": tolerance}
    assert {tuple(o.token_ids): o.score for o in outputs} == pytest.approx(
        {tuple(e.token_ids): e.score for e in expected}, **close
    )
    assert [o.score for o in outputs] == pytest.approx([e.score for e in expected], **close)


def assert_same_answer(actual, expected, tolerance=1e-5):
    """Two runs of one request agree in everything but usage and timing."""
    if isinstance(actual, HornbeamError) or isinstance(expected, HornbeamError):
        assert repr(actual) == repr(expected)
        return
    (facts, numbers), (expected_facts, expected_numbers) = _answer(actual), _answer(expected)
    assert facts == expected_facts
    assert numbers == pytest.approx(expected_numbers, abs=tolerance, rel=tolerance)


def _answer(result):
    facts, numbers = [result.proven, result.warning], []
    scored = list(result.prompt_logprobs or [])
    for output in result.outputs:
        facts += [output.index, output.token_ids, output.text, output.finish_reason, output.entries]
        numbers += [output.score, output.cumulative_logprob]
        scored += output.logprobs or []
    scored += [rival for token in scored for rival in token.top]
    return facts + [token.id for token in scored], numbers + [token.logprob for token in scored]


def assert_fits(counts, probabilities):
    """Pearson's test at about four standard deviations, with the rare outcomes taken as one."""
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts)
    total = sum(counts.values())
    cells = [(counts[key], total * p) for key, p in probabilities.items() if total * p >= 5]
    rest = total - sum(seen for seen, _ in cells), total - sum(due for _, due in cells)
    cells += [rest] if rest[1] > 1e-6 else []
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    freedom = len(cells) - 1
    assert freedom > 0
    # Wilson and Hilferty's cube root makes the statistic nearly normal.
    variance = 2 / (9 * freedom)
    assert ((statistic / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance) < 4

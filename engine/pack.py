"""One flat batch, and each request's rows among its logits.

    request   A: middle chunk   B: last chunk   C: 3 beams   D: greedy   E: 1 + 2 drafts
    rows      none              0               1 2 3        4           5 6 7

This is the only place that knows where a request's rows begin. All other code is handed them.
"""

from dataclasses import dataclass

import numpy as np

from .arrays import Ints
from .cache.span import Span
from .request import Request
from .scheduler import Grant


@dataclass(frozen=True)
class Packed:
    spans: list[Span]
    rows: dict[Request, Ints]
    has_drafts: bool


def pack(plan: list[Grant]) -> Packed:
    rows: dict[Request, Ints] = {}
    spans, offset, has_drafts = [], 0, False
    # Context requests first, then generation requests.
    for grant in sorted(plan, key=lambda grant: grant.request.search.length > 0):
        span = grant.request.grow(grant.tokens, grant.room)
        if span.nodes:
            spans.append(span)
            rows[grant.request] = np.arange(offset, offset + span.scored + span.rows)
            offset += span.scored + span.rows
            has_drafts |= span.rows > grant.request.tree.tips
    return Packed(spans, rows, has_drafts)

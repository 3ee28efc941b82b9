"""Which requests run, and how many tokens each gets. No tensors here."""

from collections import deque
from dataclasses import dataclass

from .cache.slots import Slots
from .drafts.speculation import Room
from .request import Request, Update
from .results import Stats

_NO_ROOM = Room()


@dataclass(frozen=True)
class Grant:
    request: Request
    tokens: int
    room: Room  # for drafts, beyond `tokens`


class Scheduler:
    """Nobody starves: requests enter in order, the oldest is never preempted, and each pass
    begins with those that have gone longest without one.
    """

    def __init__(self, slots: Slots, budget: int, cheap_rows: int) -> None:
        self._slots, self._budget, self._cheap_rows = slots, budget, cheap_rows
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, int] = {}  # oldest first, with the last pass each was in
        self.stats = Stats(cache_tokens=slots.capacity)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self._running:
            del self._running[request]
        elif request in self._waiting:
            self._waiting.remove(request)
        else:
            return
        request.release()
        stats = self.stats
        stats.prompt_tokens += len(request.prompt) * (request.started > 0)
        stats.cached_tokens += request.cached_tokens
        stats.generated_tokens += request.generated_tokens
        stats.drafted_tokens += request.speculation.drafted
        stats.accepted_tokens += request.speculation.accepted
        self._measure()
        assert not (self.idle and self._slots.used), "An idle engine holds no slots."

    def schedule(self) -> list[Grant]:
        for request in self._running:
            request.reuse()
        backlogs = {request: request.tree.backlog for request in self._running}
        self._admit(backlogs)
        self._make_room(backlogs)
        self._measure()
        return self._grant(backlogs)

    def retire(self, plan: list[Grant]) -> list[tuple[Request, Update]]:
        """Lets go of the requests that are over; returns the news of all that have any."""
        over = [request for request in self._running if request.is_over]
        moved = [g.request for g in plan if g.request.search.length and not g.request.is_over]
        for request in over:
            self.remove(request)
        self._measure()
        return [(request, update) for request in over + moved if (update := request.update())]

    def count_pass(self) -> None:
        self.stats.forward_passes += 1
        self._measure()

    def recover(self) -> None:
        """After a failed pass, which left slots unwritten that any request may have adopted."""
        for request in reversed([request for request in self._running if not request.is_over]):
            self._preempt(request)
        for request in self._running:
            request.release()
        self._slots.forget_prefixes()

    def _admit(self, backlogs: dict[Request, int]) -> None:
        if not self._waiting:
            return
        # A large request counts for only part of the load, so a few cannot shut the others out.
        most = max(1, self._budget // 4)
        load = sum(min(backlog, most) for backlog in backlogs.values())
        # Beyond its backlog, each keeps room for one more step, or it would be preempted at once.
        promised = sum(n + request.search.params.max_rows for request, n in backlogs.items())
        while self._waiting and load < 8 * most:
            request = self._waiting[0]
            request.reuse()
            backlog = request.tree.backlog
            promised += backlog + request.search.params.max_rows
            if self._running and promised > self._slots.available:
                request.release()
                return
            self._running[self._waiting.popleft()] = self.stats.forward_passes
            backlogs[request] = backlog
            load += min(backlog, most)

    def _make_room(self, backlogs: dict[Request, int]) -> None:
        while sum(backlogs.values()) > self._slots.available:
            newest, _ = backlogs.popitem()
            if backlogs:
                self._preempt(newest)
                continue
            newest.warning = (
                f"The request outgrew the cache of {self._slots.capacity} tokens and was cut "
                "short. Lower beam_width, n or max_tokens, or raise --cache-tokens."
            )
            with newest.guard():
                newest.search.cut_short()

    def _preempt(self, request: Request) -> None:
        del self._running[request]
        request.release()
        self._waiting.appendleft(request)
        self.stats.preemptions += 1

    def _grant(self, backlogs: dict[Request, int]) -> list[Grant]:
        total = sum(backlogs.values())
        tokens = backlogs if total <= self._budget else self._ration(backlogs)
        room = _NO_ROOM
        if tokens and (spare := min(self._budget, self._slots.available) - total) > 0:
            cheap = max(0, min(spare, self._cheap_rows - total))
            room = Room(spare // len(tokens), cheap // len(tokens))
        for request in tokens:
            self._running[request] = self.stats.forward_passes + 1
        return [Grant(request, count, room) for request, count in tokens.items()]

    def _ration(self, backlogs: dict[Request, int]) -> dict[Request, int]:
        """First a step or a small chunk for each in turn; then the rest, oldest first."""
        tokens: dict[Request, int] = {}
        left = self._budget
        for request in sorted(backlogs, key=self._running.__getitem__):
            share = max(request.tree.least_growth, min(backlogs[request], self._budget // 16))
            if share <= left or not tokens:  # What exceeds the whole budget runs alone.
                tokens[request] = share
                left -= share
        for request in filter(tokens.__contains__, backlogs):
            more = max(0, min(left, backlogs[request] - tokens[request]))
            tokens[request] += more
            left -= more
        return tokens

    def _measure(self) -> None:
        stats = self.stats
        stats.requests_running, stats.cache_tokens_used = len(self._running), self._slots.used
        stats.cache_tokens_peak = max(stats.cache_tokens_peak, stats.cache_tokens_used)

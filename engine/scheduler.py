"""Which requests run, and how many tokens each gets. No tensors here."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, Ints
from .cache.slots import Slots
from .drafts.speculation import Room
from .request import Request, Update
from .results import Stats
from .running import Running

_LOAD = 8  # how many large requests may be running at once; each counts for a quarter of a pass


@dataclass(frozen=True)
class Schedule:
    seats: Ints
    tokens: Ints  # for each seat
    room: Room  # for each one's drafts, beyond its tokens


class Scheduler:
    """Nobody starves: requests enter in order, the oldest is never preempted, and each pass
    begins with those that have gone longest without one.
    """

    def __init__(self, slots: Slots, budget: int, cheap_rows: int) -> None:
        self._slots, self._budget, self._cheap_rows = slots, budget, cheap_rows
        # A large request counts for only part of the load, so a few cannot shut the others out.
        self._most_load = max(1, budget // 4)
        self._waiting: deque[Request] = deque()
        # Every request adds at least 1 to the load, and takes a slot.
        self.running = Running(slots, min(_LOAD * self._most_load, slots.capacity) + 1)
        self.stats = Stats(cache_tokens=slots.capacity)

    @property
    def idle(self) -> bool:
        return not self._waiting and not len(self.running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.seat is not None:
            self.running.leave(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        else:
            return
        stats, state = self.stats, request.state.record
        stats.prompt_tokens += len(request.prompt) * (request.started > 0)
        stats.cached_tokens += request.cached_tokens
        stats.generated_tokens += int(state["generated_tokens"])
        stats.drafted_tokens += int(state["drafted_tokens"])
        stats.accepted_tokens += int(state["accepted_tokens"])
        self._measure()
        assert not (self.idle and self._slots.used), "An idle engine holds no slots."

    def schedule(self) -> Schedule:
        running = self.running
        for request in running.requests[running.seats[prompt_backlog(self._states()) > 0]]:
            request.reuse()
        if self._waiting:
            self._admit()
        self._make_room()
        self._measure()
        return self._grant()

    def retire(self, schedule: Schedule) -> list[tuple[Request, Update]]:
        """Lets go of the requests that are over; returns the news of all that have any."""
        running = self.running
        streaming = [r for r in running.requests[schedule.seats] if r is not None and r.streams]
        moved = [request for request in streaming if request.search.length and not request.is_over]
        over = running.requests[running.seats[self._states()["beam_count"] == 0]].tolist()
        for request in over:
            self.remove(request)
        self._measure()
        return [(request, request.update()) for request in over + moved]

    def count_pass(self) -> None:
        self.stats.forward_passes += 1
        self._measure()

    def recover(self) -> None:
        """After a failed pass, which left slots unwritten that any request may have adopted."""
        for request in self.running.requests[self.running.seats[::-1]]:
            if request.is_over:
                self.running.release(request)
            else:
                self._preempt(request)
        self._slots.forget_prefixes()

    def _states(self) -> Array:
        """A copy of the running requests' records, oldest first."""
        return self.running.states.take(self.running.seats)

    def _admit(self) -> None:
        states = self._states()
        backlogs = _backlog(states)
        load = int(np.minimum(backlogs, self._most_load).sum())
        # Beyond its backlog, each keeps room for one more step, or it would be preempted at once.
        promised = int(backlogs.sum() + states["max_rows"].sum())
        while self._waiting and load < _LOAD * self._most_load:
            request = self._waiting[0]
            request.reuse()
            state = request.state.record
            backlog = int(_backlog(state))
            promised += backlog + int(state["max_rows"])
            if len(self.running) and promised > self._slots.available:
                request.release()
                return
            state["last_pass"] = self.stats.forward_passes
            self.running.enter(self._waiting.popleft())
            load += min(backlog, self._most_load)

    def _make_room(self) -> None:
        running = self.running
        while _backlog(self._states()).sum() > self._slots.available:
            newest = running.requests[running.seats[-1]]
            if len(running) == 1:
                newest.outgrow(running.forest(), self._slots.capacity)
                return
            self._preempt(newest)

    def _preempt(self, request: Request) -> None:
        self.running.leave(request)
        self._waiting.appendleft(request)
        self.stats.preemptions += 1

    def _grant(self) -> Schedule:
        states = self._states()
        backlogs = np.where(states["beam_count"] > 0, _backlog(states), 0)
        total = int(backlogs.sum())
        tokens = backlogs if total <= self._budget else self._ration(states, backlogs)
        seats, room = self.running.seats[tokens > 0], Room()
        if len(seats) and (spare := min(self._budget, self._slots.available) - total) > 0:
            cheap = max(0, min(spare, self._cheap_rows - total))
            room = Room(spare // len(seats), cheap // len(seats))
        self.running.states["last_pass"][seats] = self.stats.forward_passes + 1
        return Schedule(seats, tokens[tokens > 0], room)

    def _ration(self, states: Array, backlogs: Ints) -> Ints:
        """First a step or a small chunk for each in turn; then the rest, oldest first."""
        # An encoder's input is never split, and neither are the beams.
        only_beams = backlogs == states["unencoded"] + states["beam_count"]
        least = np.where(only_beams, backlogs, states["unencoded"] + 1)
        shares = np.maximum(least, np.minimum(backlogs, self._budget // 16)).tolist()
        tokens, left = np.zeros_like(backlogs), self._budget
        for at in states["last_pass"].argsort(kind="stable").tolist():
            if shares[at] <= left or left == self._budget:  # What exceeds the budget runs alone.
                tokens[at] = shares[at]
                left -= shares[at]
        wanted = np.where(tokens > 0, backlogs - tokens, 0)
        more: Ints = np.minimum(wanted, np.maximum(left - (wanted.cumsum() - wanted), 0))
        return tokens + more

    def _measure(self) -> None:
        stats = self.stats
        stats.requests_running, stats.cache_tokens_used = len(self.running), self._slots.used
        stats.cache_tokens_peak = max(stats.cache_tokens_peak, stats.cache_tokens_used)


def prompt_backlog(states: Any) -> Any:
    """Of one record, or an array of them: the tokens of the encoder and trunk still to compute."""
    return states["unencoded"] + states["trunk_length"] - states["trunk_computed"]


def _backlog(states: Any) -> Any:
    """How many slots it takes to catch up."""
    return prompt_backlog(states) + states["pending"]

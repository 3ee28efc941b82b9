"""Which requests run, and how many tokens each gets. No tensors here."""

from collections import deque
from dataclasses import dataclass

from ..arrays import Array, Ints
from ..cache.grants import demand, grant
from ..cache.slots import Slots
from ..drafts.speculation import Room
from ..errors import Unavailable
from ..results import Stats
from .request import Request, Update
from .running import Running

_LOAD = 8  # how many large requests may be running at once; each counts for a quarter of a pass


@dataclass(frozen=True)
class Schedule:
    segments: Array  # of `Segment`, with their budgets: context requests first
    room: Room  # what each segment may add in drafts, beyond its budget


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

    def requests(self) -> list[Request]:
        return [*self.running.in_order, *self._waiting]

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        """Lets go of a request that was cancelled."""
        if request.request_index is not None and self.running.in_flight[request.request_index]:
            request.fail(Unavailable("The request was cancelled."))  # It retires after its pass.
        elif request.request_index is not None or request in self._waiting:
            self._let_go(request)
            self._measure()

    def schedule(self) -> Schedule:
        """Schedules the next pass, when none is in flight and no request is left to retire."""
        self._admit_waiting()
        self._make_room()
        return self._grant(self.running.request_indices)

    def schedule_ahead(self, least_tokens: int) -> Schedule | None:
        """Schedules the requests that are not in flight, if they have so many tokens to compute.

        It preempts nobody: the slots that are missing may be about to come free.
        """
        self._admit_waiting()
        running = self.running
        request_indices = running.request_indices[~running.in_flight[running.request_indices]]
        if least_tokens <= demand(running.states, request_indices, 0)[0] <= self._slots.available:
            return self._grant(request_indices)
        return None

    def retire(self) -> list[tuple[Request, Update]]:
        """Lets go of the requests that are over; returns the news of all that have any."""
        over = self.running.over()
        for request in over:
            self._let_go(request)
        self._measure()
        moved = [r for r in self.running.in_order if r.streams and r.has_news]
        return [(request, request.update()) for request in over + moved]

    def count_pass(self) -> None:
        self.stats.forward_passes += 1
        self._measure()

    def recover(self) -> None:
        """Frees all slots after a failed pass: any request may hold some that it left blank."""
        for request in self.running.in_order[::-1]:
            if request.is_over:
                self.running.release(request)
            else:
                self._preempt(request)
        self._slots.forget_prefixes()

    def _let_go(self, request: Request) -> None:
        if request.request_index is None:
            self._waiting.remove(request)
        else:
            self.running.leave(request)
        stats, counters = self.stats, request.counters
        stats.prompt_tokens += len(request.prompt) * bool(counters["started"])
        stats.cached_tokens += request.cached_tokens
        stats.generated_tokens += int(counters["generated_tokens"])
        stats.drafted_tokens += int(counters["drafted_tokens"])
        stats.accepted_tokens += int(counters["accepted_tokens"])
        assert not (self.idle and self._slots.used), "An idle engine holds no slots."

    def _admit_waiting(self) -> None:
        for request in self.running.in_context.values():
            request.reuse()
        if self._waiting:
            self._admit()

    def _grant(self, request_indices: Ints) -> Schedule:
        self._measure()
        number = self.stats.forward_passes + 1
        segments, total = grant(self.running.states, request_indices, self._budget, number)
        room = Room()
        if len(segments) and (spare := min(self._budget, self._slots.available) - total) > 0:
            cheap = max(0, min(spare, self._cheap_rows - total))
            room = Room(spare // len(segments), cheap // len(segments))
        return Schedule(segments, room)

    def _admit(self) -> None:
        _, load, promised = demand(
            self.running.states, self.running.request_indices, self._most_load
        )
        while self._waiting and load < _LOAD * self._most_load and not self.running.is_full:
            request = self._waiting[0]
            request.reuse()
            state = request.state.record
            backlog = request.trunk.backlog + int(state["pending"])
            promised += backlog + int(state["reserved_slots"])
            if len(self.running) and promised > self._slots.available:
                request.release()
                return
            request.counters["last_pass"] = self.stats.forward_passes
            self.running.enter(self._waiting.popleft())
            load += min(backlog, self._most_load)

    def _make_room(self) -> None:
        running = self.running
        while demand(running.states, running.request_indices, 0)[0] > self._slots.available:
            newest = running.in_order[-1]
            if len(running) == 1:
                newest.outgrow(running.forest(), self._slots.capacity)
                return
            self._preempt(newest)

    def _preempt(self, request: Request) -> None:
        self.running.leave(request)
        self._waiting.appendleft(request)
        self.stats.preemptions += 1

    def _measure(self) -> None:
        stats = self.stats
        stats.requests_running, stats.cache_tokens_used = len(self.running), self._slots.used
        stats.cache_tokens_peak = max(stats.cache_tokens_peak, stats.cache_tokens_used)

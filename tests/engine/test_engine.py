import asyncio
import threading

import pytest

from hornbeam.engine import Engine, Options, Params, Progress
from hornbeam.engine.errors import QueueFull, Unavailable
from tests.engine.oracles import assert_same_answer

PROMPT = [40, 41, 300, 7, 99]
BEAMS = {"beam_width": 3, "max_tokens": 8}
HELD = Params(max_tokens=400, ignore_eos=True, logits_processors=["hold"])


class Gate:
    """A plugin that holds the engine inside a step until it is opened."""

    def __init__(self):
        self.calls, self.reached, self.opened = 0, threading.Event(), threading.Event()

    def hold(self, input_ids, scores):
        self.calls += 1
        self.reached.set()
        assert self.opened.wait(60)
        return scores

    async def wait(self):
        assert await asyncio.to_thread(self.reached.wait, 60)


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def engine(tiny, gate):
    options = Options(dtype="float64", cache_tokens=1024, max_queue=8, plugins={"hold": gate.hold})
    with Engine(tiny(), options) as engine:
        yield engine
        gate.opened.set()


def test_concurrent_callers_each_get_their_own_answer(engine, rig):
    async def main():
        calls = [engine.generate([n, *PROMPT], Params(**BEAMS)) for n in range(10, 16)]
        return await asyncio.gather(*calls)

    for n, result in enumerate(asyncio.run(main()), 10):
        assert_same_answer(result, rig().generate([n, *PROMPT], **BEAMS))
        assert 0 < result.timing.queued <= result.timing.first_token <= result.timing.total


def test_a_slow_reader_stalls_nothing_and_misses_no_text(engine):
    async def main():
        params = Params(max_tokens=40, ignore_eos=True)
        events = engine.stream(PROMPT, params)
        first = await anext(events)
        unstreamed = await engine.generate(PROMPT, params)  # It began later, so it ends later.
        return [first] + [event async for event in events], unstreamed

    (*progress, result), unstreamed = asyncio.run(main())
    assert_same_answer(result, unstreamed)
    assert all(isinstance(event, Progress) for event in progress)
    assert "".join(event.delta for event in progress) == result.outputs[0].text
    assert len(progress) <= 2


def test_cancelling_the_wait_stops_the_work(engine, gate):
    async def main():
        task = asyncio.create_task(engine.generate(PROMPT, HELD))
        await gate.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        gate.opened.set()
        await engine.generate(PROMPT, Params(**BEAMS))

    asyncio.run(main())
    stats = engine.stats()
    assert gate.calls == 1
    assert (stats.requests_running, stats.requests_waiting, stats.cache_tokens_used) == (0, 0, 0)


def test_a_full_queue_refuses_and_loses_nothing(engine, gate):
    async def main():
        held = await engine.submit(PROMPT, HELD)
        await gate.wait()
        jobs = [await engine.submit(PROMPT, Params(max_tokens=1)) for _ in range(8)]
        with pytest.raises(QueueFull):
            await engine.submit(PROMPT)
        held.cancel()
        gate.opened.set()
        return [await job.result() for job in jobs]

    assert [len(result.outputs) for result in asyncio.run(main())] == [1] * 8


def test_a_hung_step_fails_every_open_request(engine, gate):
    async def main():
        job = await engine.submit(PROMPT, HELD)
        await gate.wait()
        assert engine.check_health(patience=600) is None
        assert "hangs" in engine.check_health(patience=0)
        for waiting in job.result(), engine.generate(PROMPT):
            with pytest.raises(Unavailable, match="hangs"):
                await waiting
        job.cancel()

    asyncio.run(main())


def test_a_lost_device_fails_the_engine(engine, gate):
    async def main():
        job = await engine.submit(PROMPT, HELD)
        await gate.wait()
        engine._thread.core.failure = "The device is lost."
        gate.opened.set()
        for waiting in job.result(), engine.generate(PROMPT):
            with pytest.raises(Unavailable, match="device is lost"):
                await waiting
        assert engine.check_health(patience=600) == "The device is lost."

    asyncio.run(main())


def test_closing_fails_open_requests_and_refuses_new_ones(engine, gate):
    async def main():
        job = await engine.submit(PROMPT, HELD)
        await gate.wait()
        closing = asyncio.create_task(asyncio.to_thread(engine.close))
        for waiting in job.result(), engine.generate(PROMPT):
            with pytest.raises(Unavailable, match="shut down"):
                await waiting
        gate.opened.set()
        await closing

    asyncio.run(main())

from hornbeam.engine.cache import nodes
from tests.engine.oracles import assert_same_answer

PROMPT, WIDE = [40, 41, 300], {"beam_width": 30, "max_tokens": 6, "ignore_eos": True}


def test_a_finished_request_can_be_read_while_the_store_grows_and_is_reused(rig, monkeypatch):
    expected = rig().generate(PROMPT, **WIDE)
    monkeypatch.setattr(nodes, "_FIRST_SIZE", 2)
    rig = rig()
    unread = rig.add(PROMPT, **WIDE)
    for token in range(10, 15):
        rig.generate([token], **WIDE)
    assert_same_answer(rig.result(unread), expected)


def test_every_node_is_free_again_once_its_request_is_dropped(rig):
    rig = rig()
    store, cancelled = rig.core.scheduler.running.nodes, rig.add(PROMPT, **WIDE)
    rig.step(3)
    rig.core.scheduler.remove(cancelled)
    rig.generate(PROMPT, **WIDE)
    store.reserve(1)
    assert len(store.array) - store.free[0] == 1 + 3 * 30  # those of the request that is held
    del cancelled
    store.reserve(1)
    assert sorted(store.free[1:]) == list(range(len(store.array)))

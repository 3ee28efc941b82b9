from tests.engine.rig import Rig


def test_jacobi_iteration_drafts_text_that_has_not_appeared_yet(tiny):
    # With small weights a token depends on little but the one before it, so iteration converges.
    model, accepted = tiny(initializer_range=0.005), {"lookup": 0, "lookahead": 0}
    for first in range(10, 100, 10):
        prompt = [first]
        (plain,) = Rig(model).generate(prompt, max_tokens=30, ignore_eos=True).outputs
        text = prompt + plain.token_ids
        novel = next(at for at, token in enumerate(text) if token in text[:at])
        for drafter in accepted:
            params = {"max_tokens": max(1, novel - 1), "ignore_eos": True}
            accepted[drafter] += (
                Rig(model, speculate=drafter).generate(prompt, **params).usage.accepted_tokens
            )
    assert accepted["lookup"] == 0 < accepted["lookahead"]


def test_iteration_goes_on_after_guesses_that_fail(rig, monkeypatch):
    rig, observed = rig(speculate="lookahead"), []
    request = rig.add([50, 60, 70], max_tokens=40, ignore_eos=True)
    monkeypatch.setattr(request.speculation.drafter, "observe", observed.append)
    rig.run()
    assert len(observed) >= 5

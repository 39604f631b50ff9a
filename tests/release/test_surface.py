"""What a release offered stays: names, signatures, defaults, flags and JSON keys may only grow."""

from pathlib import Path

from tests.release.surface import surface


def test_every_released_fact_still_holds(cli):
    now = surface()
    for pin in Path(__file__).parent.glob("*.txt"):
        released = set(pin.read_text("utf-8").splitlines())
        required = {fact for fact in released if fact.startswith("required: ")}
        assert sorted(released - required - now) == []
        # A released function or command must not come to need a new argument.
        callables = {fact.partition(" takes ")[0] for fact in released if " takes " in fact}
        new = {fact for fact in now - required if fact.startswith("required: ")}
        assert [fact for fact in new if any(fact.startswith(f"required: {c} ") for c in callables)] == []
    assert len(released) > 1000

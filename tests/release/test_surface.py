"""What a release's manual showed stays, unless CHANGELOG.md says how to upgrade."""

import re
from pathlib import Path

from tests.release.surface import surface

# Each has its row in CHANGELOG.md.
CHANGED = r"has the default (C|GNsize) =|^plot has the default out|"
CHANGED += r"\b(stage|mend|advice|planned|revisions|upgraded|logged)\b"


def test_every_released_fact_still_holds(cli):
    now = surface()
    (pin,) = Path(__file__).parent.glob("*.txt")
    released = set(pin.read_text("utf-8").splitlines())
    required = {fact for fact in released if fact.startswith("required: ")}
    assert [fact for fact in sorted(released - required - now) if not re.search(CHANGED, fact)] == []
    # A released function or command must not come to need a new argument.
    new = {fact.removeprefix("required: ") for fact in now - required if fact.startswith("required: ")}
    callables = {fact.partition(" takes ")[0] for fact in released if " takes " in fact}
    assert [f for f in new if f.rpartition(" ")[0] in callables and not re.search(CHANGED, f)] == []
    assert {
        "stepper().step takes state",
        "laplace() has outputs",
        "wrap() has unwrap",
        "auto takes time_max at 1",
    } <= released

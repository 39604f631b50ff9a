"""The names by which people mark a training, a validation and a test part."""

import re
import unicodedata

PARTS = ("train", "val", "test")
_WORDS = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev", "test": "test(ing)?"}
_AROUND = "(?:x|y|set|data|images?|labels?)?"
ANY_PART = "|".join(_WORDS.values())


def part_named(name: str) -> str | None:
    """For names such as Train, seg_test, Xvalid, training_set or PublicTest."""
    words = [
        word.lower()
        for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", unicodedata.normalize("NFKC", name))
    ]
    found = [
        part
        for part, pattern in _WORDS.items()
        if any(re.fullmatch(f"{_AROUND}({pattern}){_AROUND}", word) for word in words)
    ]
    return found[0] if len(found) == 1 else None

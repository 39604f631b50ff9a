"""A sweep's summary as Markdown and LaTeX, in which a user's text stays text.

A cell is a text, or a tuple with the texts of a mean and perhaps its deviation.
"""

import math
import re
from collections.abc import Callable, Sequence

Cell = str | tuple[str, ...]
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
} | {sign: f"\\{sign}" for sign in "#$%&_{}"}


def rounded(mean: float | None, deviation: float | None, factor: float) -> tuple[str, ...]:
    """The mean gets the digits that two of its deviation leave meaningful, and from two to six in all."""
    if mean is None:
        return ()
    values = [factor * value for value in (mean, deviation) if value is not None]
    size = math.floor(math.log10(max(map(abs, values)) or 1))
    digits = min(max(size - math.floor(math.log10(values[1])) + 2, 2), 6) if deviation else 4
    if -3 <= size < 6:
        return tuple(f"{value:.{max(digits - 1 - size, 0)}f}" for value in values)
    return tuple(f"{value:.{shown - 1}e}" for value, shown in zip(values, (digits, 2), strict=False))


def texts(
    rows: Sequence[Sequence[Cell]], text: Callable[[str], str], numbers: Callable[[tuple[str, ...]], str]
) -> list[list[str]]:
    def one(cell: Cell) -> str:
        if isinstance(cell, str):
            return text("".join(sign if sign.isprintable() else " " for sign in cell))
        return numbers(cell) if cell else ""

    return [list(map(one, row)) for row in rows]


def _are_numbers(rows: Sequence[Sequence[Cell]]) -> list[bool]:
    return [isinstance(cell, tuple) for cell in rows[0]]


def markdown(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    head, *body = texts(
        [header, *rows], lambda text: re.sub(r"[\\`*_\[\]<>|&$~@:]", r"\\\g<0>", text), " ± ".join
    )
    rule = ["---:" if is_number else "---" for is_number in _are_numbers(rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))


def _mathematics(numbers: tuple[str, ...]) -> str:
    powers = [
        re.sub(r"e([-+]\d+)", lambda match: rf" \cdot 10^{{{int(match[1])}}}", each) for each in numbers
    ]
    return "$" + r" \pm ".join(powers) + "$"


def latex(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """A tabular that needs no package."""
    cells = texts(
        [header, *rows], lambda text: "".join(_LATEX.get(sign, sign) for sign in text), _mathematics
    )
    head, *body = (" & ".join(line) + r" \\" for line in cells)
    columns = "".join("r" if is_number else "l" for is_number in _are_numbers(rows))
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "".join(f"{line}\n" for line in lines)

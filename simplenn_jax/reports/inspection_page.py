"""inspect.html: one page that needs no other file. The user's text reaches it only through the template."""

import base64
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from simplenn_jax.reports.held_out import Report
from simplenn_jax.reports.inspection import Inspection
from simplenn_jax.reports.predictions import table_of_outputs
from simplenn_jax.store.figures import literal, new_figure

_MOST_CLASSES, _MOST_NUMBERS, _MOST_POINTS = 20, 6, 2000


def _address(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _thumbnail(pixels: np.ndarray) -> str:
    if pixels.dtype != np.uint8:
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]))
    image.thumbnail((128, 128))
    image.save(content := io.BytesIO(), "PNG")
    return _address(content, "png")


def _spectrum(found: Inspection, axis: Any) -> None:
    ranks = range(1, len(found.eigenvalues) + 1)
    axis.bar(ranks, found.eigenvalues)
    axis.set(xlabel="rank", ylabel="eigenvalue", xticks=ranks)


def _reliability(found: Inspection, axis: Any) -> None:
    axis.plot([0, 1], [0, 1], color="grey", linewidth=1)
    for name, curve in found.reliabilities.items():
        (line,) = axis.plot(curve.confidences, curve.accuracies, label=name)
        sizes = 6 + 300 * curve.counts / curve.counts.sum()
        axis.scatter(curve.confidences, curve.accuracies, sizes, color=line.get_color(), clip_on=False)
    axis.set(
        xlabel="probability of the predicted class", ylabel="share that is right", xlim=(0, 1), ylim=(0, 1)
    )
    axis.legend(loc="lower right")


def _roc(found: Inspection, axis: Any) -> None:
    assert found.held_out and found.held_out.roc
    axis.plot([0, 1], [0, 1], color="grey", linewidth=1)
    axis.plot(found.held_out.roc.false_alarms, found.held_out.roc.hits, clip_on=False)
    axis.set(xlabel="1 - specificity", ylabel="recall", xlim=(0, 1), ylim=(0, 1))


def _numbers(output: int, found: Inspection, axis: Any) -> None:
    assert found.held_out and found.held_out.numbers
    true, predicted = (each[:_MOST_POINTS, output] for each in found.held_out.numbers)
    axis.plot(*[[true.min(), true.max()]] * 2, color="grey", linewidth=1)
    axis.scatter(true, predicted, 8, alpha=0.6, linewidths=0)
    axis.set(xlabel="true", ylabel="predicted", title=literal(found.held_out.outputs[output]["label"]))


def _confusions(report: Report) -> list[tuple[Any, Any, Any]]:
    """The commonest: the true class, the predicted one, and how often."""
    assert report.confusion is not None
    counts, labels = report.confusion * (1 - np.eye(len(report.confusion), dtype=int)), report.outputs
    commonest = zip(
        *np.unravel_index(np.argsort(-counts, None, "stable")[:_MOST_CLASSES], counts.shape), strict=True
    )
    return [(labels[i]["label"], labels[j]["label"], counts[i, j]) for i, j in commonest if counts[i, j]]


def page(found: Inspection) -> str:
    def drawn(draw: Callable[[Inspection, Any], None]) -> str:
        figure, panels = new_figure(1, 1, width=4.4, height=3.1)
        draw(found, panels[0, 0])
        figure.savefig(content := io.BytesIO(), format="svg")
        return _address(content, "svg+xml")

    report = found.held_out
    outputs = range(min(len(report.outputs), _MOST_NUMBERS)) if report and report.numbers else ()
    figures = {
        "spectrum": drawn(_spectrum),
        "reliability": found.reliabilities and drawn(_reliability),
        "roc": report and report.roc and drawn(_roc),
        "numbers": [drawn(functools.partial(_numbers, output)) for output in outputs],
    }
    helpers = {"thumbnail": _thumbnail, "table_of": table_of_outputs, "confusions": _confusions}
    template = Path(__file__).with_name("inspect.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True)
    return environment.from_string(template).render(
        **vars(found), **helpers, figures=figures, most_classes=_MOST_CLASSES
    )

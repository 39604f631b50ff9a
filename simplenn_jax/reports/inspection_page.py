"""inspect.html: one page that needs no other file. The user's text reaches it only through the template."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from simplenn_jax.reports.inspection import Inspection
from simplenn_jax.store.figures import new_figure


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


def page(found: Inspection) -> str:
    figures = {}
    for draw in (_spectrum, _reliability):
        figure, panels = new_figure(1, 1, width=4.4, height=3.1)
        draw(found, panels[0, 0])
        figure.savefig(content := io.BytesIO(), format="svg")
        figures[draw.__name__[1:]] = _address(content, "svg+xml")
    template = Path(__file__).with_name("inspect.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True)
    return environment.from_string(template).render(**vars(found), figures=figures, thumbnail=_thumbnail)

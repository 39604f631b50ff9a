"""Ways of bringing photos to one size, compared on photos that are held out of a folder of classes."""

import simplenn_jax as snn

snn.configure()

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from experiments import common

WAYS = {
    "crop": ImageOps.fit,
    "stretch": Image.Image.resize,
    "pad": lambda photo, size: ImageOps.pad(photo, size, color=(124, 116, 104)),
}


def photos(folder: Path, way: str, size: tuple[int, int]) -> snn.Dataset:
    files = sorted(folder.glob("*/*.jpg"))
    images = [np.asarray(WAYS[way](Image.open(file).convert("RGB"), size[::-1])) for file in files]
    return snn.Dataset(np.stack(images), np.array([file.parent.name for file in files]))


def head_accuracy(data: snn.Dataset) -> float:
    """Of a linear head on ResNet-18's features, by cross-validation."""
    few, _ = data.split(0.99)
    model = snn.train(few, pretrained="timm/resnet18.a1_in1k", freeze="all", resize=data.dim[:2], steps=0)
    body = snn.Network(data.dim, model.net.layers[:-1])
    extractor = snn.Model(body, model.params[:-1], np.arange(body.outputs), model.preprocessing)
    features = extractor.scores(data.images)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    return cross_val_score(LogisticRegression(max_iter=300), features, data.labels, cv=folds).mean()


def scratch_accuracy(data: snn.Dataset, seed: int) -> float:
    rest, held_out = data.split(0.3, seed)
    choices = {"net": "Swift1", "flip": True, "horizon": 300, "calibrate": False}
    return snn.auto(rest, 1000, seed=seed, **choices).accuracy(held_out)


def main() -> None:
    options = common.parser("photos.whole_photos", __doc__)
    options.add_argument("folder", type=Path, help="with a folder of JPEG files for each class")
    folder = options.parse_args().folder
    for way in WAYS:
        head = head_accuracy(photos(folder, way, (224, 224)))
        small = photos(folder, way, (64, 84))
        scratch = np.mean([scratch_accuracy(small, seed) for seed in range(3)])
        print(f"{way}: a head on ResNet-18 {head:.1%}, Swift1 from nothing {scratch:.1%}", flush=True)


if __name__ == "__main__":
    main()

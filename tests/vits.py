"""A tiny checkpoint in the form of Hugging Face's `transformers`, and an oracle for it in NumPy."""

import json

import numpy as np
import safetensors.numpy
import scipy.special

WIDTH, HEADS, PATCH, GRID = 12, 2, 4, 5
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]
NAMES = {
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}


def write_transformer(folder, family="dinov2", **config):
    """Its own images have 20 pixels a side. Like the published ones, only the ViT has a head and a prefix."""
    rng, tensors = np.random.default_rng(0), {}

    def add(name, *shape):
        tensors[f"{name}.weight"] = (
            rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5 if shape[1:] else rng.uniform(0.5, 1, shape)
        )
        tensors[f"{name}.bias"] = rng.normal(size=shape[0]) / 5

    add("embeddings.patch_embeddings.projection", WIDTH, 3, PATCH, PATCH)
    tensors["embeddings.cls_token"] = rng.normal(size=(1, 1, WIDTH))
    tensors["embeddings.position_embeddings"] = rng.normal(size=(1, 1 + GRID**2, WIDTH))
    for block in ("encoder.layer.0", "encoder.layer.1"):
        for name, shape in zip(NAMES[family], [[WIDTH], [WIDTH], [24, WIDTH], [WIDTH, 24]], strict=True):
            add(f"{block}.{name}", *shape)
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add(f"{block}.attention.{name}", WIDTH, WIDTH)
        for number in (1, 2) if family == "dinov2" else ():
            tensors[f"{block}.layer_scale{number}.lambda1"] = rng.normal(size=WIDTH)
    add("layernorm", WIDTH)
    stored = {f"vit.{name}" if family == "vit" else name: tensor for name, tensor in tensors.items()}
    head = {"classifier.weight": np.ones((3, WIDTH)), "classifier.bias": np.ones(3)}
    stored |= head if family == "vit" else {"embeddings.mask_token": np.ones((1, WIDTH))}
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(
        {name: np.float32(t) for name, t in stored.items()}, folder / "model.safetensors"
    )
    about = {
        "model_type": family,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "layer_norm_eps": 1e-3,
    }
    (folder / "config.json").write_text(json.dumps(about | config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": DEVIATION}))
    return tensors


def bicubic(values, count):
    """Along the first axis, as `torch.nn.functional.interpolate` does it."""

    def weight(d, a=-0.75):
        return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a

    rows = []
    for source in (np.arange(count) + 0.5) * len(values) / count - 0.5:
        taps = range(int(np.floor(source)) - 1, int(np.floor(source)) + 3)
        rows.append(sum(weight(abs(source - tap)) * values[np.clip(tap, 0, len(values) - 1)] for tap in taps))
    return np.array(rows)


def features_of(tensors, family, image):
    def dense(name, x):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(name, x):
        normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3)
        return normal * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    rows, columns = image.shape[0] // PATCH, image.shape[1] // PATCH
    pixels = ((image / 255 - MEAN) / DEVIATION).reshape(rows, PATCH, columns, PATCH, 3)
    x = dense(
        "embeddings.patch_embeddings.projection", pixels.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
    )
    first, *others = tensors["embeddings.position_embeddings"][0]
    positions = bicubic(bicubic(np.reshape(others, (GRID, GRID, -1)), rows).swapaxes(0, 1), columns).swapaxes(
        0, 1
    )
    x = np.vstack([tensors["embeddings.cls_token"][0] + first, x + positions.reshape(x.shape)])
    for block in ("encoder.layer.0", "encoder.layer.1"):
        before, after, wide, narrow = (f"{block}.{name}" for name in NAMES[family])
        scales = [tensors.get(f"{block}.layer_scale{number}.lambda1", 1) for number in (1, 2)]
        parts = [
            dense(f"{block}.attention.attention.{name}", norm(before, x))
            for name in ("query", "key", "value")
        ]
        heads = zip(*(np.split(part, HEADS, 1) for part in parts), strict=True)
        mixed = np.hstack([scipy.special.softmax(q @ k.T / q.shape[1] ** 0.5, 1) @ v for q, k, v in heads])
        x = x + scales[0] * dense(f"{block}.attention.output.dense", mixed)
        hidden = dense(wide, norm(after, x))
        x = x + scales[1] * dense(narrow, hidden * scipy.special.ndtr(hidden))
    x = norm("layernorm", x)
    return np.concatenate([x[0], x[1:].mean(0)]) if family == "dinov2" else x[0]

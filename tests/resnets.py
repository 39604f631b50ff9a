"""A tiny checkpoint in timm's form, and an oracle for it."""

import json

import numpy as np
import safetensors.numpy
from jax import lax

MEAN, DEVIATION = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25])


def write_resnet(folder, bottleneck=False, architecture="resnet18", side=16):
    rng, tensors = np.random.default_rng(0), {}

    def add(convolution, norm, inputs, outputs, size):
        tensors[f"{convolution}.weight"] = rng.normal(size=(outputs, inputs, size, size)) / (
            size * inputs**0.5
        )
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{part}"] = rng.uniform(0.5, 1, outputs) - 0.6 * (
                part in ("bias", "running_mean")
            )

    add("conv1", "bn1", 3, 6, 7)
    for name, width in (("layer1.0", 6), ("layer2.0", 16)):
        for number, size in enumerate((1, 3, 1) if bottleneck else (3, 3), 1):
            add(f"{name}.conv{number}", f"{name}.bn{number}", 6 if number == 1 else width, width, size)
    add("layer2.0.downsample.0", "layer2.0.downsample.1", 6, 16, 1)
    tensors |= {
        "fc.weight": rng.normal(size=(5, 16)),
        "fc.bias": rng.normal(size=5),
        "bn1.num_batches_tracked": np.ones(()),
    }
    folder.mkdir()
    safetensors.numpy.save_file(
        {name: np.float32(t)[...] for name, t in tensors.items()}, folder / "model.safetensors"
    )
    about = {"input_size": [3, side, side], "mean": MEAN.tolist(), "std": DEVIATION.tolist()}
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": about}))
    return tensors


def as_torch_computes(tensors, images):
    def layer(x, convolution, norm, stride=1):
        kernel, (scale, bias, mean, variance) = (
            np.float32(tensors[f"{convolution}.weight"]),
            (
                tensors[f"{norm}.{p}"][:, None, None]
                for p in ("weight", "bias", "running_mean", "running_var")
            ),
        )
        y = lax.conv_general_dilated(
            np.float32(x), kernel, (stride,) * 2, [(kernel.shape[2] // 2,) * 2] * 2, precision="highest"
        )
        return (np.asarray(y) - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = layer(((images / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2), "conv1", "bn1", 2).clip(0)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    x = windows[:, :, ::2, ::2].max((4, 5))
    for name in sorted({name[:8] for name in tensors if name.startswith("layer")}):
        stride, count, y = (
            2 if name[5] > "1" and name[7] == "0" else 1,
            2 + (f"{name}.conv3.weight" in tensors),
            x,
        )
        for number in range(1, count + 1):
            y = layer(
                y.clip(0), f"{name}.conv{number}", f"{name}.bn{number}", stride if number == count - 1 else 1
            )
        if f"{name}.downsample.0.weight" in tensors:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (y + x).clip(0)
    return x.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"]

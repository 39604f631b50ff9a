"""The encoder that the vision transformers of Hugging Face's `transformers` share."""

import math
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.images import check_dim
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.models.network.layers.activations import ExactGelu
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.normalisation import LayerNorm
from simplenn_jax.models.network.layers.transformer import Attention, ClassToken, Embeddings, Patches, Tokens
from simplenn_jax.trained.families.published import Files, Json, Published, Stack, Tensors, residual

_PLAIN = {"hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True}
_USUAL_SIDE = 224


class Family(NamedTuple):
    """The names of a block's tensors, and what holds where its files say nothing."""

    title: str
    norms: tuple[str, str]  # Before the attention, and before the dense layers.
    dense: tuple[str, str]
    scales: tuple[str | None, str | None]  # Of the two branches' outputs.
    pools_patches: bool  # Whether its head sees the mean of the patches too.
    epsilon: float
    mean: list[float]
    deviation: list[float]


def _pointwise(weights: Weights) -> Stack:
    return [(Conv(len(weights.bias), 1), Weights(weights.kernel[None, None], weights.bias))]


def _scaled(tensors: Tensors, block: str, dense: str, scale: str | None) -> Stack:
    """A scale for each output is taken into the dense layer."""
    kernel, bias = tensors.dense(f"{block}.{dense}")
    factors = 1 if scale is None else tensors.take(f"{block}.{scale}")
    return _pointwise(Weights(kernel * factors, bias * factors))


def _norm(tensors: Tensors, name: str, epsilon: float) -> Stack:
    return [(LayerNorm(epsilon), Weights(tensors.take(f"{name}.weight"), tensors.take(f"{name}.bias")))]


def _block(tensors: Tensors, family: Family, name: str, heads: int, epsilon: float) -> Stack:
    parts = [tensors.dense(f"{name}.attention.attention.{part}") for part in ("query", "key", "value")]
    mixing: Stack = [
        *_norm(tensors, f"{name}.{family.norms[0]}", epsilon),
        *_pointwise(Weights(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))),
        (Attention(heads), ()),
        *_scaled(tensors, name, "attention.output.dense", family.scales[0]),
    ]
    widening: Stack = [
        *_norm(tensors, f"{name}.{family.norms[1]}", epsilon),
        *_pointwise(tensors.dense(f"{name}.{family.dense[0]}")),
        (ExactGelu(), ()),
        *_scaled(tensors, name, family.dense[1], family.scales[1]),
    ]
    return residual(mixing, []) + residual(widening, [])


def build_encoder(family: Family, config: Json, files: Files) -> Published:
    for key, plain in _PLAIN.items():
        if config.get(key, plain) != plain:
            raise InputError(f"its config.json sets {key} to {config[key]!r}; only {plain!r} can be built")
    about, epsilon = files.preprocessor(), config.get("layer_norm_eps", family.epsilon)
    prefix = f"{config['model_type']}."  # A checkpoint with a head has it.
    tensors = Tensors(family.title, {name.removeprefix(prefix): t for name, t in files.tensors().items()})
    tensors.drop("embeddings.mask_token", "pooler.dense.weight", "pooler.dense.bias")

    kernel = tensors.kernel("embeddings.patch_embeddings.projection")
    patch, _, channels, width = kernel.shape
    (positions,) = tensors.take("embeddings.position_embeddings", 3)
    grid = math.isqrt(len(positions) - 1)
    first = tensors.take("embeddings.cls_token", 3)[0, 0] + positions[0]
    body: Stack = [
        (
            Patches(width, patch, patch),
            Weights(kernel, tensors.take("embeddings.patch_embeddings.projection.bias")),
        ),
        (Tokens(grid), Embeddings(first, positions[1:].reshape(grid, grid, width))),
    ]
    for number in range(config.get("num_hidden_layers", 12)):
        body += _block(
            tensors, family, f"encoder.layer.{number}", config.get("num_attention_heads", 12), epsilon
        )
    body += [*_norm(tensors, "layernorm", epsilon), (ClassToken(family.pools_patches), ())]

    side = min(grid, _USUAL_SIDE // patch) * patch
    mean, deviation = about.get("image_mean", family.mean), about.get("image_std", family.deviation)
    if not about.get("do_normalize", True):
        mean, deviation = 0, 1
    return tensors.published(check_dim((side, side, channels)), mean, deviation, body, "classifier")

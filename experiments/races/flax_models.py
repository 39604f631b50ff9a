"""Three networks for 32x32 images, as a Flax user would write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def _normalised(
    x: jax.Array, train: bool, features: int, size: int, stride: int = 1, groups: int = 1
) -> jax.Array:
    x = nn.Conv(features, (size, size), stride, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)


class ResNet20(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_normalised(x, train, 16, 3))
        for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
            stride = width // x.shape[-1]
            y = _normalised(nn.relu(_normalised(x, train, width, 3, stride)), train, width, 3)
            x = nn.relu(y + (x if stride == 1 else _normalised(x, train, width, 1, stride)))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class Depthwise(nn.Module):
    """MobileNet's blocks."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_normalised(x, train, 32, 3, 2))
        for width, stride in ((64, 1), (128, 2), (128, 1), (256, 2)):
            x = nn.relu(_normalised(x, train, x.shape[-1], 3, stride, x.shape[-1]))
            x = nn.relu(_normalised(x, train, width, 1))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class Transformer(nn.Module):
    classes: int
    width: int = 64
    depth: int = 4

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.width, (4, 4), 4)(x).reshape(len(x), -1, self.width)
        x += self.param("places", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.classes)(jnp.mean(nn.LayerNorm()(x), 1))


MODELS = {"resnet20": ResNet20, "depthwise": Depthwise, "transformer": Transformer}

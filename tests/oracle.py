"""Slow, obvious versions of the forward pass and of the Gauss-Newton matrix. They share no code with ours."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

import simplenn_jax as snn
from simplenn_jax.models.network.layers.activations import ExactGelu
from simplenn_jax.models.network.layers.normalisation import LayerNorm
from simplenn_jax.models.network.layers.transformer import Attention, ClassToken, Tokens
from tests.vits import bicubic


def windows(x, size, stride):
    """(n, rows, columns, size*size, channels), with the row index running fastest."""
    down, across = (np.arange(0, extent - size + 1, stride) for extent in x.shape[1:3])
    column, row = np.divmod(np.arange(size * size), size)
    return x[:, down[:, None, None] + row, across[None, :, None] + column]


def layer_output(layer, params, x, training=False):
    match layer:
        case snn.Conv() | snn.Whiten():
            pads, layout = [(layer.padding,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            y = lax.conv_general_dilated(x, params[0], (layer.stride,) * 2, pads, dimension_numbers=layout)
            return y if params[1] is None else y + params[1][None, None, None]
        case snn.Dense():
            return x.reshape(len(x), -1) @ params[0] + params[1][None]
        case snn.Rescale():
            return x * np.array(layer.factors, x.dtype).reshape(*[1] * (x.ndim - 1), -1)
        case snn.MaxPool():
            x = jnp.pad(x, [(0, 0), *[(layer.padding,) * 2] * 2, (0, 0)], "edge")
            entries = windows(x, layer.size, layer.stride or layer.size)
            return jnp.take_along_axis(entries, entries.argmax(3, keepdims=True), 3)[:, :, :, 0]
        case snn.AvgPool():
            return windows(x, layer.size, layer.stride or layer.size).mean(3)
        case snn.GlobalAvgPool():
            return x.sum((1, 2)) / (x.shape[1] * x.shape[2])
        case snn.Relu():
            return jnp.where(x > 0, x, 0)
        case snn.Gelu():
            return x * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
        case snn.Sigmoid():
            return 1 / (1 + jnp.exp(-x))
        case snn.Tanh():
            return 2 / (1 + jnp.exp(-2 * x)) - 1
        case snn.Dropout() | snn.Softmax():  # Off without a key; and losses see the scores.
            return x
        case snn.LocalResponseNorm():
            shape = (1, 1, 1, layer.size) if layer.region == "across" else (1, layer.size, layer.size, 1)
            mean = lax.reduce_window(x * x, 0.0, lax.add, shape, (1,) * 4, "SAME") / int(np.prod(shape))
            return x / (layer.k + layer.alpha * mean) ** layer.beta
        case snn.GroupNorm():
            axes = tuple(range(1, x.ndim))
            parts = jnp.split(x, layer.groups, -1)
            parts = [
                (p - p.mean(axes, keepdims=True)) / jnp.sqrt(p.var(axes, keepdims=True) + layer.epsilon)
                for p in parts
            ]
            scale, bias = (jnp.broadcast_to(p, x.shape) for p in params)
            return jnp.concatenate(parts, -1) * scale + bias
        case snn.BatchNorm():
            scale, bias, mean, variance = (np.ones(1) if p is None else p for p in params)
            if training and not layer.running:
                mean, variance = x.mean(range(x.ndim - 1)), x.var(range(x.ndim - 1))
            with jax.numpy_rank_promotion("allow"):
                return (x - mean) / jnp.sqrt(variance + layer.epsilon) * scale + bias
        case ExactGelu():
            return x * jax.scipy.special.ndtr(x)
        case LayerNorm():
            scale, bias = (jnp.broadcast_to(p, x.shape) for p in params)
            return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
                x.var(-1, keepdims=True) + layer.epsilon
            ) * scale + bias
        case Tokens():
            down, across = (bicubic(np.eye(layer.grid), side).astype(x.dtype) for side in x.shape[1:3])
            placed = x + jnp.einsum("ri,cj,ijk->rck", down, across, params[1])[None]
            return jnp.stack([jnp.vstack([params[0], each.reshape(-1, x.shape[3])]) for each in placed])[
                :, :, None
            ]
        case Attention():
            parts = jnp.split(x.reshape(len(x), -1, x.shape[3]), 3 * layer.heads, -1)
            heads = [parts[head :: layer.heads] for head in range(layer.heads)]
            mixed = [jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v for q, k, v in heads]
            return jnp.concatenate(mixed, -1).reshape(*x.shape[:3], -1)
        case ClassToken():
            return jnp.hstack([x[:, 0, 0], x[:, 1:, 0].mean(1)][: 1 + layer.with_mean])
        case snn.Residual():
            y = forward(layer.layers, params[0], x)
            if layer.shortcut:
                return y + forward(layer.shortcut, params[1], x)
            if y.shape == x.shape:
                return y + x
            stride = next(s for s in range(1, 9) if x[:, ::s, ::s].shape[1:3] == y.shape[1:3])
            return y + layer_output(snn.Conv(y.shape[-1], 1, stride), params[1][0], x)
    raise NotImplementedError(f"add {layer} to the oracle")


def forward(layers, params, x, training=False):
    for layer, weights in zip(layers, params, strict=True):
        x = layer_output(layer, weights, x, training)
    return x


def dense(apply, params, x, y, loss, C):
    """The outputs, f, the gradient and the mean of J'BJ, from the whole Jacobian."""
    theta, unflatten = ravel_pytree(params)
    z, jacobian = jax.jit(
        lambda t: (apply(unflatten(t), x), jax.jacfwd(lambda t: apply(unflatten(t), x))(t))
    )(theta)
    theta, z, jacobian = (np.asarray(a, np.float64) for a in (theta, z, jacobian))
    target, identity = np.eye(z.shape[1])[y], np.eye(z.shape[1])
    if loss == "mse":
        losses, slopes, hessians = ((z - target) ** 2).sum(1), 2 * (z - target), [2 * identity] * len(z)
    else:
        p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
        losses, slopes, hessians = (
            -(target * np.log(p)).sum(1),
            p - target,
            [np.diag(q) - np.outer(q, q) for q in p],
        )
    f = theta @ theta / (2 * C * len(z)) + losses.mean()
    gradient = theta / (C * len(z)) + np.einsum("nk,nkp->p", slopes, jacobian) / len(z)
    return z, f, gradient, sum(j.T @ b @ j for j, b in zip(jacobian, hessians, strict=True)) / len(z)

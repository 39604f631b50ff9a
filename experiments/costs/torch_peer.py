"""Our presets in PyTorch at its best on CPU: channels last, and pooling before ReLU."""

from collections.abc import Iterator

import jax
import numpy as np
import torch
from torch.nn import functional

import simplenn_jax as snn

Tensors = tuple[torch.Tensor, ...]
CHUNKS = (32, 64, 128)


def tensors(params: object) -> Tensors:
    leaves = [torch.tensor(np.asarray(leaf)) for leaf in jax.tree.leaves(params)]
    return tuple(
        t.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t
        for t in leaves
    )


class Peer:
    """Means over the data of the squared error, its gradient and its Gauss-Newton product."""

    def __init__(self, net: snn.Network, params: object, x: np.ndarray, y: np.ndarray) -> None:
        self.net, self.params = net, tensors(params)
        self.x, self.y = torch.tensor(x).permute(0, 3, 1, 2), torch.eye(net.outputs)[torch.tensor(y)]

    def _forward(self, params: Tensors, x: torch.Tensor) -> torch.Tensor:
        weights, layers = iter(params), self.net.layers
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            if isinstance(layer, snn.Conv):
                x = functional.conv2d(x, next(weights), next(weights), layer.stride, layer.padding)
            elif isinstance(layer, snn.Dense):
                x = x.permute(0, 2, 3, 1).flatten(1) @ next(weights) + next(weights)
            elif isinstance(layer, snn.MaxPool):
                x = functional.max_pool2d(x, layer.size).relu_()
            elif not isinstance(following, snn.MaxPool):
                x = x.relu_()
        return x

    def _chunks(self, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.x.split(size), self.y.split(size), strict=True)

    def f(self, size: int) -> float:
        with torch.inference_mode():
            return float(
                sum(((self._forward(self.params, x) - y) ** 2).sum() for x, y in self._chunks(size))
            ) / len(self.x)

    def gradient(self, size: int) -> Tensors:
        params = tuple(p.detach().requires_grad_() for p in self.params)
        for x, y in self._chunks(size):
            ((self._forward(params, x) - y) ** 2).sum().backward()
        return tuple(p.grad / len(self.x) for p in params)

    def product(self, size: int) -> Tensors:
        """With the weights themselves as the vector. One forward pass serves both Jv and its transpose."""
        total = [torch.zeros_like(p) for p in self.params]
        for x, _ in self._chunks(size):

            def outputs_and_jv(params: Tensors, x: torch.Tensor = x) -> tuple[torch.Tensor, torch.Tensor]:
                return torch.func.jvp(lambda p: self._forward(p, x), (params,), (self.params,))

            _, pull, jv = torch.func.vjp(outputs_and_jv, self.params, has_aux=True)
            for sum_, part in zip(total, pull(2 * jv.detach())[0], strict=True):
                sum_ += part
        return tuple(part / len(self.x) for part in total)

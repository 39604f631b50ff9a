"""The model that a run starts from."""

import dataclasses
from typing import Any

import jax
import numpy as np

from simplenn_jax.base.backend import fixed_numerics
from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.config import Config
from simplenn_jax.data import preprocessing
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.models.network.network import Network, init_params, param_shapes
from simplenn_jax.store.networks import network_of
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model


def run_key(seed: int) -> jax.Array:
    """The key for everything after the first weights."""
    with fixed_numerics():  # Layers fold their small numbers into the key of the weights.
        return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), 2**31 - 1)


def seeded_params(seed: int, net: Network, dtype: Any, images: Any = None) -> PyTree:
    return init_params(jax.random.key(seed, impl="threefry2x32"), net, np.dtype(dtype), images=images)


def check_outputs(net: Network, labels: np.ndarray) -> None:
    if net.outputs != len(labels):
        raise InputError(
            f"the network's last layer has {net.outputs} outputs, but the data has {len(labels)} classes, "
            "tags or numbers"
        )


def starting_network(config: Config, inputs: Inputs) -> Network:
    init, named = inputs.init, config.sources.net
    shape, outputs = inputs.train.dim, len(inputs.task.labels)
    if init is None:
        net = network_of(named, shape, outputs)
    else:
        net = Network(shape, init.net.layers) if config.transfer.pretrained else init.net
        net = freezing.with_head(net, outputs) if inputs.needs_head else net
        if named is not None and network_of(named, shape, outputs) != net:
            raise InputError("the initial model has another network than the one given; leave out --net")
    if net.input_shape != shape:
        raise InputError(f"the network takes images of shape {net.input_shape}, but the data's are {shape}")
    check_outputs(net, inputs.task.labels)
    return net


def trained_part(config: Config, net: Network) -> tuple[Network, int]:
    """The network that the loop runs, and how many layers before it run only once."""
    held, images = freezing.frozen(net, config.transfer.freeze), config.images
    depth = 0 if images.flip or images.shift or images.mirror else freezing.fixed_depth(held)
    return freezing.back(held, depth), depth


def _for_pretrained(published: Preprocessing, inputs: Inputs, scale: float | None) -> Preprocessing:
    images = inputs.train.images
    low, high = preprocessing.value_range(images)
    if low < -high / 8 and scale is None:
        raise InputError(
            f"the pixels go down to {low:g}, but a pretrained network takes them from 0 up, and standardises "
            "them itself; give the raw images, or say with --scale what to divide them by"
        )
    are_photos = inputs.train.names is not None and images.dtype == np.uint8
    scale = scale or (255.0 if are_photos else preprocessing.default_scale(images))
    return Preprocessing(scale, np.broadcast_to(published.mean[0, 0], inputs.train.dim), max(-low, high), low)


def _preprocessing(config: Config, inputs: Inputs) -> Preprocessing | None:
    init, scale, images = inputs.init, config.images.scale, inputs.train.images
    if init and init.preprocessing and config.transfer.pretrained:
        return _for_pretrained(init.preprocessing, inputs, scale)
    if init and init.preprocessing and scale in (None, init.preprocessing.scale):
        return init.preprocessing
    if init and scale is None and preprocessing.default_scale(images) <= 1:
        notice("the initial model has no preprocessing, and takes these images as they are")
        return None
    return preprocessing.learn(images, scale, config.images.channel_mean)


def starting_model(config: Config, inputs: Inputs) -> Model:
    """Without an initial model it has no weights yet, and a new head is all zeros."""
    net, init = starting_network(config, inputs), inputs.init
    model = Model(
        net,
        None,
        inputs.task.labels,
        _preprocessing(config, inputs),
        config.learning.loss,
        inputs.reading,
        mirror=config.images.mirror,
        task=inputs.task.name,
        units=inputs.task.units,
    )
    if init is None:
        return model
    params = list(init.net.with_own_paths(init.params))
    if inputs.needs_head:
        kernel, bias = param_shapes(net)[place := freezing.head_place(net)]
        params[place] = Weights(np.zeros(kernel.shape), np.zeros(bias.shape))
    params = jax.tree.map(lambda leaf: np.asarray(leaf, config.hardware.dtype), tuple(params))
    holds_body = config.transfer.freeze in ("all", freezing.weighted_layers(net.layers) - 1)
    return dataclasses.replace(
        model, params=params, pretrained=init.pretrained, tuned=init.tuned or not holds_body
    )

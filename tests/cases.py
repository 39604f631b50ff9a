"""Small problems that many tests share."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import simplenn_jax as snn
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.examples import distribute

REFERENCE = Path(__file__).with_name("reference")
KEY = jax.random.key(0)
TINY = snn.Network((6, 6, 1), (snn.Conv(3, 3, padding=1), snn.Relu(), snn.MaxPool(2), snn.Dense(3)))
TINY_TOML = """
layers = [
  { type = "conv", channels = 3, size = 3, padding = 1 },
  { type = "relu" },
  { type = "maxpool", size = 2 },
  { type = "dense", units = "classes" },
]
"""


def up_to(devices):
    """On CPU the tests have three devices; a machine with one GPU has one."""
    return min(devices, jax.device_count())


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def error(got, wanted):
    """Relative to the norm of `wanted`."""
    return np.linalg.norm(flat(got) - flat(wanted)) / max(np.linalg.norm(flat(wanted)), 1e-300)


def stripes(count=61, seed=0):
    """8-bit 6x6 images whose class, 0 to 2, is the place of a bright band."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    x = rng.integers(0, 130, (count, 6, 6, 1))
    for image, label in zip(x, y, strict=True):
        image[2 * label : 2 * label + 2, :4] += 120
    return x.astype(np.uint8), y


def tiny_problem(count=61):
    x, y = stripes(count)
    return snn.init_params(KEY, TINY), x / 255 - 0.4, y


def linear(params, x):
    return x @ params["w"]


def ridge(count=200, width=10, seed=0):
    """Features whose scales differ tenfold, float targets, and zero weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width)) * np.geomspace(1, 10, width)
    return {"w": jnp.zeros((width, 1))}, x, x @ rng.normal(size=(width, 1)) + rng.normal(size=(count, 1))


def placed(objective, x, y):
    """The data as a solver gets it."""
    return distribute(requested_execution(objective), x, y)


def reference(name):
    case, net = dict(np.load(REFERENCE / f"{name}.npz")), snn.read_config(REFERENCE / f"{name}.config")
    unflatten = ravel_pytree(snn.init_params(KEY, net))[1]
    return case, net, unflatten, np.unique(case["labels"], return_inverse=True)[1].ravel()


def write_tiny_files(folder):
    """data.npz, with a test part, and net.toml; returns the arguments of `train` for them."""
    (x, y), (x_test, y_test) = stripes(), stripes(30, seed=1)
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    (folder / "net.toml").write_text(TINY_TOML)
    return [str(folder / "data.npz"), "--net", str(folder / "net.toml"), "--C", "1"]


def spawn(*arguments, **options):
    command = [sys.executable, "-m", "simplenn_jax", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

"""The Laplace approximation: a Gaussian over the weights whose precision is l G + I / C."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.compiling import call, is_tracing
from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real, notice
from simplenn_jax.base.instances import length, rows_at
from simplenn_jax.base.sizes import format_size, host_free
from simplenn_jax.base.trees import PyTree, Shape, by_path, dtype_of
from simplenn_jax.curvature import structures
from simplenn_jax.curvature.dense import CHUNK_ENTRIES
from simplenn_jax.curvature.jacobian import Coordinates
from simplenn_jax.curvature.structures import Structure
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.checks import as_instances
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import C_of, Objective, for_inputs, model_of
from simplenn_jax.objective.values import pulled, score

STRUCTURES = ("exact", "last-layer", "kronecker")
# So many outputs are differentiated at once.
_MOST_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Gaussian:
    """Over the weights at `axes`, with the precision scale G + shift I."""

    objective: Objective
    params: PyTree
    axes: Coordinates
    structure: Structure
    scale: Any
    shift: Any

    def whitened(self, rows: Array) -> Array:
        return self.structure.whitened(self.params, rows, self.scale, self.shift)

    def features(self, x: PyTree, places: Array, centred: Array) -> tuple[Array, Array]:
        """The output of each instance at its place; and a row for it, whose products are covariances."""
        model = model_of(self.objective)

        def output(point: Array, x: PyTree, place: Array) -> Array:
            z = model.scores(model.prepare(self.axes.into(self.params, point)), rows_at(x, None))
            return (z - centred * z.mean(-1, keepdims=True)).ravel()[place]

        x = model.as_inputs(x, dtype_of(self.params))
        values, rows = jax.vmap(jax.value_and_grad(output), (None, 0, 0))(
            self.axes.vector(self.params), x, places
        )
        return values, self.whitened(rows)

    def moments(self, x: PyTree, places: Array, centred: Array) -> tuple[Array, Array]:
        values, features = self.features(x, places, centred)
        return values, jnp.sum(features**2, 1)

    def drawn(self, keys: Array) -> PyTree:
        point = self.axes.vector(self.params)
        blank, pull = jax.vjp(self.whitened, jnp.zeros((len(keys), len(point)), point.dtype))
        (steps,) = pull(jax.vmap(lambda key: jax.random.normal(key, blank.shape[1:], point.dtype))(keys))
        return jax.vmap(lambda step: self.axes.into(self.params, point + step))(steps)


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """What `laplace` gives. `outputs`, `covariance`, `sample` and `log_evidence` work under `jit` and `grad`.

    Attributes:
        C: The prior's variance, with which it predicts.
        noise: Under "mse", the variance of the noise in a target; otherwise None.
        structure: How it holds the curvature: "exact", "last-layer" or "kronecker".
    """

    C: float
    noise: float | None
    structure: str
    _gaussian: _Gaussian = dataclasses.field(repr=False)  # Its scale and shift are not yet set.
    _curvatures: np.ndarray = dataclasses.field(repr=False)  # G's eigenvalues, apart from some zeros.
    _weights: int = dataclasses.field(repr=False)  # The number that are uncertain.
    _instances: int = dataclasses.field(repr=False)
    _targets: int = dataclasses.field(repr=False)  # The number of target values.
    _loss: float = dataclasses.field(repr=False)  # Summed over the instances.
    _squares: float = dataclasses.field(repr=False)  # What the prior measures.

    @property
    def _scale(self) -> float:
        """Of G in the precision."""
        return self._instances / (2 * (self.noise or 0.5))

    def effective_weights(self, C: float | None = None) -> float:
        """How many directions the data determines, and not the prior."""
        values = self._scale * self._curvatures
        return float(np.sum(values / (values + 1 / (C or self.C) + 1e-300)))

    def log_evidence(self, C: Any = None) -> Any:
        """log p(y | weights) - |weights|^2 / (2 C) - (P / 2) log C - (1 / 2) log det H, at these weights."""
        fit, noise = -self._loss, self.noise
        if noise is not None:
            fit = fit / (2 * noise) - self._targets / 2 * math.log(2 * math.pi * noise)
        values = self._scale * self._curvatures[self._curvatures > 0]
        if isinstance(C, jax.core.Tracer):
            return (
                fit
                - self._squares / (2 * C)
                - jnp.log1p(C * jnp.asarray(values, jnp.result_type(C))).sum() / 2
            )
        prior: float = self.C if C is None else np.asarray(C).item()
        check_real("C", prior, "(0, inf]")
        return fit - self._squares / (2 * prior) - float(np.log1p(prior * values).sum()) / 2

    @functools.cached_property
    def best_C(self) -> float:
        """Where `log_evidence` is highest, from 1e-12 to 1e12."""
        low, high = -12.0, 12.0
        for _ in range(50):  # There |weights|^2 equals C times the effective weights, which rises with C.
            C = 10 ** (middle := (low + high) / 2)
            low, high = (middle, high) if C * self.effective_weights(C) < self._squares else (low, middle)
        return 10**low

    def _ready(self) -> _Gaussian:
        dtype, values = dtype_of(self._gaussian.params), self._curvatures
        is_singular = len(values) < self._weights or values.min() <= 100 * np.finfo(dtype).eps * values.max()
        if math.isinf(self.C) and is_singular:
            raise InputError(
                "with C = inf, the data leaves some weights unbounded; give the objective a finite C"
            )
        return dataclasses.replace(
            self._gaussian, scale=np.array(self._scale, dtype), shift=np.array(1 / self.C, dtype)
        )

    def _for_outputs(
        self, function: Callable[..., Any], given: PyTree, centred: bool = False
    ) -> tuple[Array, Array, Shape]:
        """The two results of `function` for each output of each instance in turn, and the outputs' shape."""
        gaussian, x = self._ready(), as_instances(given).x
        shape = (length(x), *model_of(gaussian.objective).output_shape(gaussian.params, x))
        gaussian = dataclasses.replace(gaussian, objective=for_inputs(gaussian.objective, gaussian.params, x))
        total = math.prod(shape)
        size = min(max(CHUNK_ENTRIES // self._weights, 1), _MOST_ROWS, 1 << (total - 1).bit_length())
        numbers = np.arange(total + -total % size, dtype=np.int32).clip(max=total - 1).reshape(-1, size)

        def run(x: PyTree, numbers: Any) -> tuple[Array, Array]:
            instances, places = divmod(numbers, total // shape[0])
            return call(
                function,
                gaussian,
                rows_at(x, instances),
                places,
                np.array(centred, dtype_of(gaussian.params)),
            )

        if is_tracing(x):
            found = lax.map(functools.partial(run, jax.tree.map(jnp.asarray, x)), numbers)
        else:  # Any number of instances takes the same few programs.
            found = jax.tree.map(lambda *parts: np.stack(parts), *(run(x, row) for row in numbers))
        first, second = (jnp.asarray(part.reshape(-1, *part.shape[2:])[:total]) for part in found)
        return first, second, shape

    def outputs(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """The mean and the variance of the linearised model's outputs. The variance leaves the noise out."""
        mean, variance, shape = self._for_outputs(_Gaussian.moments, x)
        packing = model_of(self._gaussian.objective).packing
        if packing:
            return packing.unpacked(mean.reshape(shape)), packing.unpacked(variance.reshape(shape))
        return mean.reshape(shape), variance.reshape(shape)

    def covariance(self, x: PyTree) -> Array:
        """Between all outputs of all instances, as a matrix in the order of `outputs(x)[0].ravel()`."""
        inputs = as_instances(x).x
        rows = length(inputs) * math.prod(
            model_of(self._gaussian.objective).output_shape(self._gaussian.params, inputs)
        )
        if (need := 8 * rows * (rows + 3 * (self._weights + len(self._curvatures)))) > host_free():
            raise InputError(
                f"the covariance of {rows} outputs needs {format_size(need)}; give fewer instances"
            )
        _, features, _ = self._for_outputs(_Gaussian.features, x)
        return jnp.matmul(features, features.T, precision="highest")

    def sample(self, key: Array, n: int) -> PyTree:
        """`n` draws of the weights, shaped like `params` with a leading axis."""
        check_int("n", n)
        return call(_Gaussian.drawn, self._ready(), jax.random.split(key, n))

    def probabilities(self, x: PyTree) -> Array:
        """Of each class, with the uncertainty of the weights averaged in."""
        # A shift of all outputs changes no class, so its variance, which the data cannot lower, is left out.
        mean, variance, shape = self._for_outputs(_Gaussian.moments, x, centred=True)
        if len(shape) < 2 or shape[-1] < 2 or model_of(self._gaussian.objective).packing:
            raise InputError(f"probabilities need outputs of shape (n, classes), not {shape}; use outputs")
        mean, variance = mean.reshape(shape), variance.reshape(shape)
        if self.noise:  # The chance that each output is the largest, with Gumbel noise for the Gaussian.
            return jax.nn.softmax(mean * math.pi / jnp.sqrt(6 * (variance + self.noise)))
        return jax.nn.softmax(mean / jnp.sqrt(1 + math.pi / 8 * variance))


def _fit(objective: Objective, params: PyTree, axes: Coordinates, data: Examples) -> tuple[Array, Array]:
    """The mean loss, and what the prior measures."""
    return score(objective, params, data, lambda z: None).loss, jnp.sum(
        axes.vector(pulled(objective, data, params)) ** 2
    )


def _last_layer(objective: Objective, params: PyTree, data: Examples) -> Coordinates:
    if not (sites := anatomy(model_of(objective), params, data.instance).sites):
        raise InputError(
            'no layer was recognised in the model, so it has no last one; give structure="exact"'
        )
    return Coordinates(tuple(path for path in by_path(params) if path in sites[-1].roles))


def posterior_over(
    objective: Objective,
    params: PyTree,
    data: Examples,
    key: Array,
    noise: float | str | None = None,
    structure: str | None = None,
) -> Posterior:
    if noise is not None and objective.loss != "mse":
        raise InputError("noise goes with the loss mse")
    if noise not in (None, "estimate"):
        check_real('noise, unless it is "estimate",', noise, "(0, inf)")
    C = C_of(objective, data.y, data.total)
    if objective.C is None and math.isinf(C):
        raise InputError("the posterior needs a prior; give the objective a C, the variance of each weight")
    objective = dataclasses.replace(objective, C=C, mirror=False, bfloat16=False)
    axes = (
        _last_layer(objective, params, data)
        if structure == "last-layer"
        else Coordinates.of(objective, params, data)
    )
    loss, squares = map(float, call(_fit, objective, params, axes, data))
    if not math.isfinite(loss):
        raise InputError("the loss or the curvature is not finite; check the weights and the data")
    if structure is None:
        structure = "exact" if structures.exact_fits(objective, params, axes, data) else "kronecker"
        notice(f"the posterior's structure is {structure}")
    if structure == "kronecker":
        held = structures.kronecker(objective, params, axes, data, key)
    else:
        held = structures.exact(objective, params, axes, data)

    unset, params = np.zeros(()), jax.tree.map(jnp.asarray, jax.device_get(params))
    found = Posterior(
        C=float(C),
        noise=None if objective.loss != "mse" else 0.5 if noise in (None, "estimate") else float(noise),
        structure=structure,
        _gaussian=_Gaussian(objective, params, axes, held, unset, unset),
        _curvatures=np.asarray(held.eigenvalues, float),
        _weights=len(axes.vector(params)),
        _instances=data.total,
        _targets=data.total * structures.outputs_of(objective, params, data),
        _loss=loss * data.total,
        _squares=squares,
    )
    for _ in range(50 * (noise == "estimate")):  # The fixed point at which the evidence is highest.
        free = max(found._targets - found.effective_weights(), 1)
        found = dataclasses.replace(found, noise=max(found._loss, 1e-30) / free)
    return found


def laplace(
    objective: Objective,
    params: PyTree,
    x: PyTree,
    y: PyTree = None,
    *,
    key: Array | None = None,
    noise: float | str | None = None,
    structure: str | None = None,
    weights: Any = None,
) -> Posterior:
    """The posterior around `params`, which should minimise `objective` on `x` and `y` with these `weights`.

    The model runs as in prediction, and `key` only draws the probes of Kronecker factors.

    Args:
        noise: Under "mse", the variance of the noise, or "estimate". By default it is 1/2, as f implies.
        structure: "exact"; "last-layer", which is exact with all earlier layers held; or "kronecker". By
            default it is exact wherever that fits, and else "kronecker".
    """
    check_choice("structure", structure, (*STRUCTURES, None))
    key = jax.random.key(0) if key is None else key
    return posterior_over(*placed(objective, params, x, y, weights), key, noise, structure)

"""The Laplace approximation: a Gaussian over the weights whose precision is l G + I / C, by factors."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.backend import current_backend
from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_real
from simplenn_jax.base.trees import PyTree, count, dot, dtype_of
from simplenn_jax.curvature import factors
from simplenn_jax.curvature.probe import by_instance
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.execution import Execution, mesh_of
from simplenn_jax.objective.objective import C_of, Objective, for_inputs, model_of, preparation
from simplenn_jax.objective.rows import by_blocks
from simplenn_jax.objective.values import pulled, score

# The factors keep whole sides up to this width. They take a backward pass per output, and not one random
# probe, for one layer or while that makes no more than so many passes.
_WIDEST, _EXACT_PASSES = 4200, 2**14
# The gradients of a chunk's instances have about this many entries.
_GRADIENT_VALUES = 2**21


def _curvature(objective: Objective, params: PyTree, data: Examples, key: Array) -> tuple[Any, ...]:
    model, weights = model_of(objective), pulled(objective, data, params)
    outputs = math.prod(model.output_shape(params, data.instance.update(shape=(1, *data.instance.shape))))
    exact = len(anatomy(model, params, data.instance).sites) <= 1 or outputs * data.total <= _EXACT_PASSES
    found = factors.estimate(objective, params, data, key, None, exact=exact, widest=_WIDEST)
    return (
        factors.decompose(data.execution.mesh, found),
        score(objective, params, data, lambda z: None).loss,
        dot(weights, weights),
    )


def _moments(
    objective: Objective, params: PyTree, basis: Any, scales: Array, centred: Array, data: Examples
) -> Array:
    """The outputs and their variances, for the precision scales[0] G + scales[1] I."""
    paths = list(anatomy(model_of(objective), params, data.instance).roles)

    def work(shared: tuple[Any, ...], chunk: Chunk) -> tuple[None, Array]:
        params, prepared, basis, scales, centred = shared
        z = model_of(objective).scores(prepared, chunk.x)
        units = (jnp.eye(z[0].size, dtype=z.dtype) - centred / z[0].size).reshape(-1, 1, *z.shape[1:])

        def spread(u: Array) -> Array:
            gradients = by_instance(
                model_of(objective), params, paths, chunk, jnp.broadcast_to(u, (len(z), *u.shape))
            )
            return jax.vmap(lambda g: factors.inverse_form(basis, {path: g[path][0] for path in g}, *scales))(
                gradients
            )

        spreads = lax.map(spread, units)
        return None, jnp.stack([z, spreads.T.reshape(z.shape)], 1)

    return over_chunks(
        objective, work, (params, preparation(objective)(params), basis, scales, centred), data
    )[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """What `laplace` gives.

    Attributes:
        C: The prior's variance, with which it predicts.
        noise: Under "mse", the variance of the noise in a target; otherwise None.
    """

    C: float
    noise: float | None
    _objective: Objective = dataclasses.field(repr=False)
    _params: PyTree = dataclasses.field(repr=False)
    _basis: Any = dataclasses.field(repr=False)
    _instances: int = dataclasses.field(repr=False)
    _targets: int = dataclasses.field(repr=False)  # The number of target values.
    _loss: float = dataclasses.field(repr=False)  # Summed over the instances.
    _squares: float = dataclasses.field(repr=False)  # What the regulariser measures.

    @property
    def _weight(self) -> float:
        """Of G in the precision."""
        return self._instances / (2 * (self.noise or 0.5))

    @functools.cached_property
    def _eigenvalues(self) -> np.ndarray:
        """Of the likelihood's part of the precision."""
        return self._weight * np.concatenate(
            [np.ravel(factors.eigenvalues(f)) for f in self._basis.values()], dtype=float
        )

    def effective_weights(self, C: float | None = None) -> float:
        """How many directions the data determines, and not the prior."""
        return float(np.sum(self._eigenvalues / (self._eigenvalues + 1 / (C or self.C) + 1e-300)))

    def log_evidence(self, C: float | None = None) -> float:
        """log p(y | weights) - |weights|^2 / (2 C) - (P / 2) log C - (1 / 2) log det H, at these weights."""
        prior: float = self.C if C is None else np.asarray(C).item()
        check_real("C", prior, "(0, inf]")
        fit, noise = -self._loss, self.noise
        if noise is not None:
            fit = fit / (2 * noise) - self._targets / 2 * math.log(2 * math.pi * noise)
        values = self._eigenvalues[self._eigenvalues > 0]
        return fit - self._squares / (2 * prior) - float(np.log1p(prior * values).sum()) / 2

    @functools.cached_property
    def best_C(self) -> float:
        """Where `log_evidence` is highest, from 1e-12 to 1e12."""
        low, high = -12.0, 12.0
        for _ in range(50):  # There |weights|^2 equals C times the effective weights, which rises with C.
            C = 10 ** (middle := (low + high) / 2)
            low, high = (middle, high) if C * self.effective_weights(C) < self._squares else (low, middle)
        return 10**low

    def _moments(self, x: Any, centred: bool) -> tuple[Array, Array]:
        x, dtype = np.asarray(x), dtype_of(self._params)
        if not x.ndim or not len(x):
            raise InputError(f"give a batch of one instance or more, not an array of shape {x.shape}")
        if (
            math.isinf(self.C)
            and self._eigenvalues.min() <= 100 * np.finfo(dtype).eps * self._eigenvalues.max()
        ):
            raise InputError(
                "with C = inf, the data leaves some weights unbounded; give the objective a finite C"
            )
        model_of(self._objective).output_shape(self._params, x)
        objective, scales = (
            for_inputs(self._objective, self._params, x),
            np.array([self._weight, 1 / self.C], dtype),
        )
        chunk = objective.bsize or min(
            max(_GRADIENT_VALUES // count(self._params), 1), model_of(objective).chunk_size(True)
        )
        run = functools.partial(
            call, _moments, objective, self._params, self._basis, scales, np.array(centred, dtype)
        )
        execution = Execution(mesh_of(objective.devices), chunk, current_backend())
        both = np.concatenate(list(by_blocks(run, execution, x, None)))
        return jnp.asarray(both[:, 0]), jnp.asarray(both[:, 1])

    def outputs(self, x: Any) -> tuple[Array, Array]:
        """The mean and the variance of the linearised model's outputs. The variance leaves the noise out."""
        return self._moments(x, centred=False)

    def probabilities(self, x: Any) -> Array:
        """Of each class, with the uncertainty of the weights averaged in."""
        # A shift of all outputs changes no class, so its variance, which the data cannot lower, is left out.
        mean, variance = self._moments(x, centred=True)
        if mean.ndim != 2 or mean.shape[1] < 2:
            raise InputError(
                f"probabilities need outputs of shape (n, classes), not {mean.shape}; use outputs"
            )
        mean -= mean.mean(1, keepdims=True)
        if self.noise:  # The chance that each output is the largest, with Gumbel noise for the Gaussian.
            return jax.nn.softmax(mean * math.pi / jnp.sqrt(6 * (variance + self.noise)))
        return jax.nn.softmax(mean / jnp.sqrt(1 + math.pi / 8 * variance))


def posterior_over(
    objective: Objective, params: PyTree, data: Examples, key: Array, noise: float | str | None = None
) -> Posterior:
    if noise is not None and objective.loss != "mse":
        raise InputError("noise goes with the loss mse")
    if noise not in (None, "estimate"):
        check_real('noise, unless it is "estimate",', noise, "(0, inf)")
    C = C_of(objective, data.y, data.total)
    if objective.C is None and math.isinf(C):
        raise InputError("the posterior needs a prior; give the objective a C, the variance of each weight")
    objective = dataclasses.replace(objective, C=C, mirror=False, bfloat16=False)
    basis, loss, squares = call(_curvature, objective, params, data, key)
    if not math.isfinite(loss) or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(basis)):
        raise InputError("the loss or the curvature is not finite; check the weights and the data")
    shape = model_of(objective).output_shape(params, data.instance.update(shape=(1, *data.instance.shape)))
    targets, loss = data.total * math.prod(shape), float(loss) * data.total
    variance = None if objective.loss != "mse" else 0.5 if noise in (None, "estimate") else float(noise)
    found = Posterior(
        float(C),
        variance,
        objective,
        params,
        basis,
        data.total,
        targets,
        loss,
        float(squares),
    )
    for _ in range(50 * (noise == "estimate")):  # The fixed point at which the evidence is highest.
        found = dataclasses.replace(
            found, noise=max(loss, 1e-30) / max(targets - found.effective_weights(), 1)
        )
    return found


def laplace(
    objective: Objective, params: PyTree, x: Any, y: Any, *, key: Array, noise: float | str | None = None
) -> Posterior:
    """The posterior around `params`, which should minimise `objective` on `x` and `y`.

    The model runs as in prediction, and `key` only draws probes.

    Args:
        noise: Under "mse", the variance of the noise, or "estimate". By default it is 1/2, as f implies.
    """
    return posterior_over(*placed(objective, params, x, y), key, noise)

"""Low-rank adaptation: pretrained weights stay as they are, beside small trained corrections."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray, PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.term import Term
from unistream_jax.schema import require_positive, require_range
from unistream_jax.train.state import Learner


@dataclass(frozen=True)
class Lora:
    """The settings of LoRA, under which a kernel `W` acts as `W + scale * A @ B`.

    Attributes:
        rank: The rank of `A @ B`. Rank 0 trains every weight instead.
        scale: The factor that is often written as alpha / rank.
    """

    rank: int = 0
    scale: float = 2.0

    def __post_init__(self) -> None:
        require_range(self, 0, 4096, "rank")
        require_positive(self, "scale")


@dataclass(frozen=True)
class Adaptation:
    """Adapts the kernels under `prefix`, and the listed rows of `tables`.

    The rest of those becomes a constant in `dtype`, with no gradient, optimiser state or place in
    a checkpoint. All other parameters train as they would without it.
    """

    base: Learner
    config: Lora
    prefix: str
    tables: Mapping[str, Sequence[int]]
    dtype: DTypeLike

    @functools.cached_property
    def _fixed(self) -> dict[str, Any]:
        given = flatten_dict(self.base.warm_start, sep="/")
        fixed = {n: x for n, x in given.items() if n.startswith(self.prefix) or n in self.tables}
        if not fixed:
            raise UserError("LoRA needs pretrained weights to adapt")
        return fixed

    def learner(self) -> Learner:
        given = flatten_dict(self.base.warm_start, sep="/")
        fixed = {name: x.astype(self.dtype) for name, x in self._fixed.items()}
        return replace(
            self.base,
            init=self._init,
            objective=self._objective,
            warm_start=unflatten_dict({n: x for n, x in given.items() if n not in fixed}, sep="/"),
            constants=(fixed, self.base.constants),
        )

    def _init(self, key: PRNGKeyArray) -> PyTree:
        params, rank = flatten_dict(self.base.init(key), sep="/"), self.config.rank
        for index, name in enumerate(sorted(self._fixed)):
            shape = params.pop(name).shape
            if name in self.tables:
                params[f"{name}_rows"] = jnp.zeros((len(self.tables[name]), shape[-1]))
            elif name.endswith("/kernel"):
                noise = jax.random.normal(jax.random.fold_in(key, index), (*shape[:-1], rank))
                params[_factor(name, "a")] = noise * shape[-2] ** -0.5
                params[_factor(name, "b")] = jnp.zeros((*shape[:-2], rank, shape[-1]))
        return unflatten_dict(params, sep="/")

    def _objective(
        self, params: PyTree, constants: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> dict[str, Term]:
        fixed, others = constants
        flat = flatten_dict(params, sep="/") | fixed
        for name in fixed:
            if name in self.tables:
                change = flat.pop(f"{name}_rows").astype(self.dtype)
                flat[name] = flat[name].at[jnp.array(self.tables[name])].add(change)
            elif name.endswith("/kernel"):
                flat[_factor(name, "b")] *= self.config.scale
        return self.base.objective(unflatten_dict(flat, sep="/"), others, batch, key)

    def merged(self, params: PyTree, defer: Callable[..., Any] | None = None) -> PyTree:
        """Returns plain fp32 parameters, in which the corrections are too small to round away.

        With `defer(shape, dtype, compute)`, that stands in for each array until it is needed.
        """
        flat = flatten_dict(params, sep="/")

        def merge(name: str, changes: list[np.ndarray]) -> np.ndarray:
            weights = np.array(np.asarray(self._fixed[name]), np.float32)
            if name in self.tables:
                weights[list(self.tables[name])] += changes[0]
            elif changes:
                weights += (self.config.scale * changes[0]) @ changes[1]
            return weights

        for name, fixed in self._fixed.items():
            factors = [_factor(name, which) for which in "ab" if name.endswith("/kernel")]
            own = [f"{name}_rows"] if name in self.tables else factors
            compute = functools.partial(merge, name, [np.asarray(flat.pop(x)) for x in own])
            flat[name] = defer(fixed.shape, np.float32, compute) if defer else compute()
        return unflatten_dict(flat, sep="/")


def _factor(kernel: str, which: str) -> str:
    return f"{kernel.removesuffix('kernel')}lora_{which}"

"""Puts a learner's state and steps on the devices."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from unistream_jax.compilation import call_on_large_stack
from unistream_jax.data.packing import Share
from unistream_jax.errors import UserError
from unistream_jax.layers.execution import compute_dtype
from unistream_jax.layers.sharding import keeping_gathered
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.term import Term
from unistream_jax.train.chips import chip_of, compiler_options
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.mesh import (
    AXES,
    ROWS,
    Devices,
    check_rows,
    device_bytes,
    is_split,
    make_mesh,
    row_share,
    tree_shardings,
)
from unistream_jax.train.process import release_free_memory
from unistream_jax.train.state import Learner, TrainState, initial_state
from unistream_jax.train.step import make_optimizer, train_step, weighted_loss

_WEIGHTS_SHARE = 0.5  # Of a device's memory. The rest is for gradients and activations.
_UNKNOWN_GIGABYTES = 16  # All hosts must decide alike, so none asks its own device.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Empty:
    """Stands for an empty array, which crashes JAX 0.11's compiler as an argument of `pmap`."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def restored(cls, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, cls) else x,
            tree,
            is_leaf=lambda x: isinstance(x, cls),
        )


def _by_device(devices: int, rows: Array) -> np.ndarray | _Empty:
    shape = len(rows) // devices, *rows.shape[1:]
    return np.asarray(rows).reshape(devices, *shape) if rows.size else _Empty(shape, rows.dtype)


class Trainer:
    """The compiled steps of one learner. `step` donates the state that it is given.

    Args:
        learner: The model and its losses.
        config: The optimizer, schedule and precision.
        parallelism: How the devices are divided.
        seed: The seed of the initial weights and of every step's key.
        devices: The devices, by default all of the job's. With a number or an abstract mesh, the
            step can be traced, but not run.
    """

    def __init__(
        self,
        learner: Learner,
        config: Training,
        parallelism: Parallelism = Parallelism(),
        seed: int = 0,
        devices: Devices = None,
    ) -> None:
        self.learner, self.config = learner, config
        self.mesh = make_mesh(parallelism, devices)
        self._pmap = parallelism.pmap and isinstance(self.mesh, Mesh)
        if self._pmap and jax.process_count() > 1:
            raise UserError("pmap drives one host's devices; set parallelism.pmap=false")
        whole = learner.couples_rows or isinstance(learner.objective, Gan)
        if whole and (self._pmap or config.accumulation > 1):
            raise UserError(
                "this stage's step needs its whole batch at once, so it takes neither "
                "accumulation nor pmap; use a smaller batch or more devices"
            )
        self._rows = NamedSharding(self.mesh, ROWS)
        init_key, step_key, self._validation_key = jax.random.split(jax.random.key(seed), 3)
        optimizer = make_optimizer(config)

        init = functools.partial(initial_state, learner, optimizer, init_key)
        self.abstract_state = self._abstract(
            call_on_large_stack(jax.eval_shape, init, self._abstract(learner.warm_start))
        )
        self.whole_weights = self._keeps_weights_whole(parallelism)
        unsplit = ("tensor",) if self.whole_weights else AXES
        self.abstract_constants = self._abstract(learner.constants, unsplit)
        shardings = tree_shardings(self.abstract_state, self.mesh)
        self._init = jax.jit(init, out_shardings=shardings)

        step = functools.partial(
            train_step,
            learner=learner,
            optimizer=optimizer,
            key=step_key,
            accumulation=config.accumulation,
        )
        self._step: Any
        replicated = NamedSharding(self.mesh, PartitionSpec())
        if self._pmap:
            self._step = jax.pmap(
                lambda state, constants, rows: step(
                    state, constants, _Empty.restored(rows), axis_name="data"
                ),
                "data",
                in_axes=(None, None, 0),
                out_axes=None,
                donate_argnums=0,
                devices=list(self.mesh.devices.flat),
            )
        else:
            self._step = jax.jit(
                self._on_mesh(step),
                out_shardings=(shardings, replicated),
                donate_argnums=0,
                compiler_options=compiler_options(self.mesh),
            )
        self._terms = jax.jit(self._on_mesh(learner.objective), out_shardings=replicated)

    @functools.cached_property
    def share(self) -> Share:
        """The rows of each batch that this host must supply."""
        return row_share(self.mesh)

    @functools.cached_property
    def _constants(self) -> PyTree:
        return _load(self.learner.constants, self.abstract_constants, shared=True)

    def unload_constants(self) -> None:
        """Frees the teachers' memory for what follows. Another step would load them again."""
        vars(self).pop("_constants", None)

    @property
    def gathered_bytes(self) -> int:
        """The size of the parameters that `fsdp` splits, whole and in the compute type."""
        state, mesh = self.abstract_state, self.mesh.shape
        split = [x for x in (state.trainable | state.frozen).values() if is_split(x, "fsdp")]
        each = compute_dtype(self.config.precision).itemsize
        return each * sum(x.size for x in split) // mesh["tensor"]

    def _keeps_weights_whole(self, parallelism: Parallelism) -> bool:
        if parallelism.weights != "auto":
            return parallelism.weights == "whole"
        constants = self._abstract(self.learner.constants, ("tensor",))
        needed = device_bytes((self.abstract_state, constants)) + self.gathered_bytes
        device = self.mesh.abstract_mesh.abstract_device
        chip = device and chip_of(device.device_kind)
        return needed <= _WEIGHTS_SHARE * 1e9 * (chip.gigabytes if chip else _UNKNOWN_GIGABYTES)

    def _on_mesh(self, function: Any) -> Any:
        # Without this, fp32 products would be rounded to TF32 on a GPU and to bf16 on a TPU.
        exact = "highest" if self.config.precision == "float32" else None

        @functools.wraps(getattr(function, "func", function), updated=())
        def traced(*arguments: Any) -> Any:
            with (
                jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
                jax.default_matmul_precision(exact),
                keeping_gathered(self.whole_weights),
            ):
                return call_on_large_stack(function, *arguments)

        return traced

    def _abstract(self, tree: PyTree, over: Sequence[str] = AXES) -> PyTree:
        def describe(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(describe, tree, tree_shardings(tree, self.mesh, over))

    def init_state(self) -> TrainState:
        """Creates the state already sharded."""
        weights = self.learner.warm_start
        return self._init(_load(weights, self._abstract(weights)))

    def place(self, batch: PyTree) -> PyTree:
        """Puts this host's rows on the devices, as its part of the global batch."""

        def place(rows: Any) -> jax.Array:
            if isinstance(rows, jax.Array):
                return rows
            total = len(rows) * self.share.total // len(self.share.shards)
            check_rows(total, self.mesh.shape, self.config.accumulation)
            return jax.make_array_from_process_local_data(
                self._rows, rows, (total, *rows.shape[1:])
            )

        return jax.tree.map(place, batch)

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Array]]:
        """Runs one update, and returns the new state and its metrics. It donates `state`."""
        batch = self.place(batch)
        if self._pmap:
            batch = jax.tree.map(functools.partial(_by_device, self.mesh.size), batch)
        return self._step(state, self._constants, batch)

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """Traces the step for a global batch of these shapes. Nothing is allocated."""

        def describe(rows: Any) -> jax.ShapeDtypeStruct:
            check_rows(rows.shape[0], self.mesh.shape, self.config.accumulation)
            return jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=self._rows)

        described = jax.tree.map(describe, batch)
        return self._step.trace(self.abstract_state, self.abstract_constants, described)

    def validate(self, state: TrainState, batches: Sequence[PyTree]) -> dict[str, float]:
        """Returns each term's mean over all batches, with the same noise every time."""
        params, key = state.params, self._validation_key
        results = [self._terms(params, self._constants, self.place(b), key) for b in batches]
        terms: dict[str, Term] = jax.tree.map(lambda *parts: np.sum(parts), *results)
        loss = weighted_loss(terms, self.learner.loss_weights)
        return {"loss": float(loss)} | {name: float(term.mean) for name, term in terms.items()}


def _load(tree: PyTree, abstract: PyTree, shared: bool = False) -> PyTree:
    """Places one array at a time, so that the host never holds a whole model.

    With `shared`, leaves of one `origin` become one array, as a teacher and LoRA's base may be.
    """
    placed: dict[Any, jax.Array] = {}

    def load(leaf: Any, described: jax.ShapeDtypeStruct) -> jax.Array:
        origin = (shared and getattr(leaf, "origin", None)) or object()
        if (key := (origin, leaf.dtype, described.sharding)) not in placed:
            whole = np.asarray(leaf)
            array = jax.make_array_from_callback(whole.shape, described.sharding, whole.__getitem__)
            placed[key] = array.block_until_ready()
        return placed[key]

    loaded = jax.tree.map(load, tree, abstract)
    release_free_memory()
    return loaded

"""Puts a learner's state and steps on the devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from unistream_jax.errors import UserError
from unistream_jax.losses.term import Term
from unistream_jax.train.config import Parallelism, Training
from unistream_jax.train.mesh import ROWS, make_mesh, tree_shardings
from unistream_jax.train.optimizer import make_optimizer
from unistream_jax.train.state import Learner, TrainState, initial_state
from unistream_jax.train.step import train_step, weighted_loss


class Trainer:
    """The compiled steps of one learner. `step` donates the state that it is given."""

    def __init__(
        self,
        learner: Learner,
        config: Training,
        parallelism: Parallelism = Parallelism(),
        seed: int = 0,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self.learner, self.config = learner, config
        self.mesh = make_mesh(parallelism, devices)
        self._pmap = parallelism.pmap
        self._rows = NamedSharding(self.mesh, ROWS)
        init_key, step_key, self._validation_key = jax.random.split(jax.random.key(seed), 3)
        optimizer = make_optimizer(config)

        init = functools.partial(initial_state, learner, optimizer, init_key)
        shapes = jax.eval_shape(init, learner.warm_start)
        shardings = tree_shardings(shapes, self.mesh)
        self.abstract_state = jax.tree.map(
            lambda leaf, sharding: leaf.update(sharding=sharding), shapes, shardings
        )
        self._init = jax.jit(init, out_shardings=shardings)
        self._constants = self._place(learner.constants)

        step = functools.partial(
            train_step,
            learner=learner,
            optimizer=optimizer,
            key=step_key,
            accumulation=config.accumulation,
        )
        self._step: Any
        if self._pmap:
            self._step = jax.pmap(
                functools.partial(step, axis_name="data"),
                "data",
                in_axes=(None, None, 0),
                out_axes=None,
                donate_argnums=0,
                devices=list(self.mesh.devices.flat),
            )
        else:
            out_shardings = (shardings, NamedSharding(self.mesh, PartitionSpec()))
            self._step = jax.jit(self._on_mesh(step), out_shardings=out_shardings, donate_argnums=0)
        self._terms = jax.jit(self._on_mesh(learner.objective))

    def _on_mesh(self, function: Any) -> Any:
        @functools.wraps(getattr(function, "func", function), updated=())
        def traced(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*arguments)

        return traced

    def _place(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, tree_shardings(tree, self.mesh))

    def init_state(self) -> TrainState:
        """Creates the state already sharded."""
        return self._init(self._place(self.learner.warm_start))

    def _check_rows(self, batch: PyTree, accumulation: int) -> None:
        shards = self.mesh.shape["data"] * self.mesh.shape["fsdp"]
        for rows in {len(leaf) for leaf in jax.tree.leaves(batch)}:
            if rows % (shards * accumulation):
                raise UserError(
                    f"a batch of {rows} rows does not divide over {shards} device(s) and "
                    f"{accumulation} part(s); use a multiple of {shards * accumulation}"
                )

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Array]]:
        self._check_rows(batch, self.config.accumulation)
        if self._pmap:
            count = self.mesh.size
            batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
        else:
            batch = jax.device_put(batch, self._rows)
        return self._step(state, self._constants, batch)

    def validate(self, state: TrainState, batches: Sequence[PyTree]) -> dict[str, float]:
        """Each term's mean over all batches, with the same noise every time."""
        params, results = state.params, []
        for batch in batches:
            self._check_rows(batch, 1)
            placed = jax.device_put(batch, self._rows)
            results.append(self._terms(params, self._constants, placed, self._validation_key))
        terms: dict[str, Term] = jax.tree.map(lambda *parts: np.sum(parts), *results)
        loss = weighted_loss(terms, self.learner.loss_weights)
        return {"loss": float(loss)} | {name: float(term.mean) for name, term in terms.items()}

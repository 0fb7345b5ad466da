"""A fourth system, written with public names alone: a filter that learns to remove noise."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import unistream_jax as us


@us.register_part("denoiser/filter")
@dataclass(frozen=True)
class FilterConfig:
    taps: int = 9

    def init_params(self, key):
        return {"taps": jnp.zeros(self.taps)}


def denoise(params, samples):
    return jnp.convolve(samples, params["taps"], mode="same")


def objective(params, constants, batch, key):
    output = jnp.vectorize(lambda x: denoise(params["filter"], x), signature="(n)->(n)")
    error = (output(batch["noisy"]) - batch["clean"]) ** 2
    return {"mse": us.masked_term(error, jnp.ones(error.shape, bool))}


@dataclass(frozen=True, kw_only=True)
class FilterStage(us.DataStage, us.ModelStage):
    model: FilterConfig = FilterConfig()
    samples: int = 4000

    def starting_point(self, run):
        return us.ModelFolder({"filter": self.model})

    def learner(self, run, start):
        return us.Learner(start.init_params, objective)

    def feed(self, run, start, share=us.Share()):
        def batch(split, key):
            rngs = [np.random.default_rng([*key, row]) for row in share.of(self.rows)]
            clean = np.stack(
                [np.resize(split.audio(x.integers(len(split))), self.samples) for x in rngs]
            )
            noise = np.stack([x.normal(0, 0.1, self.samples) for x in rngs])
            return {"clean": clean, "noisy": (clean + noise).astype(np.float32)}

        return self.drawn(run, run.data(self).training_splits, batch)

    def blank_batch(self, start):
        return dict.fromkeys(["clean", "noisy"], np.zeros((self.rows, self.samples), np.float32))


@us.register_system("denoiser")
class Denoiser(us.LoadedModel):
    title = "Denoiser"

    def __init__(self, folder, name, precision):
        super().__init__(folder, name, precision)
        self.params = {"taps": np.asarray(folder.params["filter"]["taps"])}

    def __call__(self, samples):
        return np.asarray(denoise(self.params, samples))


def experiment():
    training = us.Training(60, learning_rate=0.02, weight_decay=0)
    return us.Experiment(
        (
            us.HumCorpusStage(utterances=12),
            FilterStage(name="filter", rows=8, training=training),
            us.ExportStage(name="export", model="filter"),
        )
    )

"""The Uni-Stream paper's comparisons at the quickstart's size, each with three seeds.

    unistream train experiments/findings/train.py --workdir runs/quickstart
    python experiments/findings/score.py runs/quickstart

The seeds share the quickstart's corpus, tokenizer and latents. docs/results.md has the tables.
"""

import typing
from dataclasses import replace

import unistream_jax as us
from unistream_jax import unistream
from unistream_jax.unistream.recipes import Variant, teachers

SEEDS = (1, 2, 3)
STAGE_1_STEPS, STAGE_2_STEPS = 600, 600
EARLY_STEP = STAGE_2_STEPS * 40_000 // 300_000  # Where the paper takes its early checkpoint.


def stages(base: us.Experiment, seed: int) -> list[us.Stage]:
    def again(stage: us.Stage, name: str, steps: int) -> unistream.UniStreamStage:
        assert isinstance(stage, unistream.UniStreamStage)
        training = replace(stage.training, steps=steps, seed=seed, validate_every=steps)
        return replace(stage, name=f"{name}_{seed}", training=training)

    tts, asr = (again(base[name], name, STAGE_1_STEPS) for name in ("tts", "asr"))
    assert tts.tts is not None
    # Its text runs ahead of its speech, so its window has to hold a whole utterance.
    layout = unistream.FixedRatioLayout(voice_frames=tts.tts.layout.voice_frames, window=80)
    made = [tts, asr, replace(tts, name=f"fixed_ratio_{seed}", tts=replace(tts.tts, layout=layout))]
    for variant in typing.get_args(Variant):
        unified = replace(again(base["unified"], variant, STAGE_2_STEPS), start=tts.name)
        unified = teachers(unified, variant, tts.name, asr.name)
        early = replace(unified.training, stop_after=EARLY_STEP)
        made += [replace(unified, name=f"early_{unified.name}", training=early), unified]
    return list(made)


def experiment() -> us.Experiment:
    base = unistream.quickstart()
    shared = [base[name] for name in ("corpus", "tokenizer", "tts_latents", "asr_latents")]
    compared = [stage for seed in SEEDS for stage in stages(base, seed)]
    export = unistream.ExportStage(name="export_findings", model=compared[-1].name)
    return us.Experiment((*shared, *compared, export))

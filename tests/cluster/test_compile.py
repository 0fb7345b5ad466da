"""The papers' steps, compiled for H100s without one. Some networks have fewer layers here."""

import importlib.util
import json
import math
import re

import jax
import pytest

from tests.conftest import ROOT
from unistream_jax.cli.main import main
from unistream_jax.cluster import hlo
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.plan_compile import compile_only_devices, compile_step
from unistream_jax.recipes.experiment import DryRun
from unistream_jax.recipes.overrides import load_experiment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the cuda extra"),
]
MARK = 13  # Each device gets a multiple of so many rows, and no weight's size has this factor.
PER_ROW = 256  # A contrastive loss may gather one speaker vector for each row.
DISCRIMINATORS = '{"kind": "waveform", "width": 16, "periods": [2], "scales": 1, "windows": [128]}'
WAVEFORM = "strides=[16,20]", "block_taps=[3]", "dilations=[1]", "width=64"
SMALLER = {
    "cyclecodec": [
        f"codec.discriminators={DISCRIMINATORS}",
        *(f"codec.model.networks.{x}" for x in WAVEFORM),
    ],
    "flashtts": [
        "tokenizer.model.blocks=1",
        "teacher.model.layers=2",
        "teacher.model.looks_back=[1]",
        f"vocoder.discriminators={DISCRIMINATORS}",
        *(f"vocoder.model.{x}" for x in WAVEFORM),
    ],
}
HEAD = ["vibevoice.assume.unistream.head.layers=1"]


@pytest.fixture(autouse=True)
def _optimizations():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def test_stage_two_at_full_size_gathers_each_weight_once_and_hides_that(capsys, tmp_path):
    file = ROOT / "experiments/paper/unified_tts_teacher.py"
    assert main(["plan", str(file), "--hardware=h100x8", f"--hlo={tmp_path}", "--json"]) == 0
    first, stage = json.loads(capsys.readouterr().out)["stages"]
    compiled, weights = stage["compiled"], 2 * stage["trained_parameters"]
    moved = compiled["collective_bytes"]
    assert sum(moved.values()) <= 7.5e9
    assert moved["all-gather"] == pytest.approx(weights, rel=0.01) == moved["reduce-scatter"]
    assert stage["collective_bytes"] == pytest.approx(sum(moved.values()), rel=0.01)
    assert 0.9 < sum(stage["memory"].values()) / compiled["memory_bytes"] < 1.4
    assert compiled["exposed_seconds"] < 0.1 * compiled["seconds"]
    assert first["compiled"]["kernels"] < compiled["kernels"]

    text = (tmp_path / "unified.hlo").read_text()
    assert "attention_forward" in text and "attention_backward" in text
    assert not re.search(r"\b(1024,1024|1152,1152)\]", text)  # No mask, and no scores.
    flops = sum(x.flops for x in hlo.schedule(text, 8) if isinstance(x, hlo.Kernel))
    assert flops == pytest.approx(stage["flops_per_step"] / 8, rel=0.05)


@pytest.mark.parametrize(
    ("file", "name", "hardware"),
    [
        ("asr", "asr", "h100x8"),
        ("tts_time_aligned", "tts", "h100x8"),
        ("tts_fixed_ratio", "fixed_ratio", "h100x8"),
        ("unified_supervised", "unified_supervised", "h100x8"),
        ("unified_both_teachers", "unified_both_teachers", "h100x8"),
        ("unified_tts_teacher", "unified", "h100x16"),
        ("unified_student", "student", "h100x8"),
        *(("cyclecodec", name, "h100x4") for name in ("codec", "cycle")),
        *(
            ("flashtts", name, "h100x8")
            for name in ("tokenizer", "language_model", "heads", "teacher", "student", "vocoder")
        ),
    ],
)
def test_no_stage_gathers_the_batch(file, name, hardware, tmp_path):
    hardware = parse_hardware(hardware)
    changes = [f"batch_multiple={MARK * hardware.hosts}", f"{name}.training.precision=bfloat16"]
    changes += SMALLER.get(file, [] if file == "asr" else HEAD)
    run = DryRun(load_experiment(ROOT / f"experiments/paper/{file}.py", changes).resolved())
    trainer, batch = run.experiment[name].dry_run(run, compile_only_devices(hardware))
    compile_step(trainer, batch, hardware, tmp_path / "step.hlo")
    events = hlo.schedule((tmp_path / "step.hlo").read_text(), hardware.devices)
    collectives = [event for event in events if isinstance(event, hlo.Collective)]
    rows = max(run.experiment[name].batch_rows.values())
    shapes = {(each.kind, buffer.shape) for each in collectives for buffer in each.buffers}
    assert max(math.prod(shape) for _, shape in shapes) > 1e5  # The gradients.
    # XLA joins the gradients that it all-reduces into vectors, which may have any length.
    sizes = [math.prod(shape) for kind, shape in shapes if (kind, len(shape)) != ("all-reduce", 1)]
    assert not [size for size in sizes if size % MARK == 0 and size > rows * max(rows, PER_ROW)]
    if hardware.hosts > 1:  # Only the gradients' shards cross the network.
        assert {x.kind for x in collectives if max(x.group) >= 8} == {"all-reduce"}
        crossing = sum(x.bytes for x in collectives if max(x.group) >= 8)
        assert crossing == pytest.approx(2 * trainer.gathered_bytes / 8, rel=0.01)

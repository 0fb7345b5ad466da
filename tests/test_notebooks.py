"""Runs each notebook's cells in order, and checks that it shows what its text says."""

import json
import shutil

import matplotlib.pyplot as plt
import pytest

from tests.conftest import ROOT

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    monkeypatch.chdir(tmp_path / "notebooks")
    plt.switch_backend("agg")

    def run(name, smoke=None):
        if smoke:
            shutil.copytree(smoke, tmp_path / "runs/smoke")
        names = {"__name__": "__main__"}
        for cell in json.loads((NOTEBOOKS / f"{name}.ipynb").read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
        return names

    yield run
    plt.close("all")


def test_they_are_stored_without_outputs():
    paths = list(NOTEBOOKS.glob("*.ipynb"))
    cells = [cell for path in paths for cell in json.loads(path.read_text())["cells"]]
    assert all(f"test_{path.stem}" in globals() for path in paths)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_tour(execute, smoke):
    names = execute("tour", smoke)
    assert (
        len(names["words"]) >= len(names["label"].words) - 1 and names["synthesized"].std() > 0.01
    )


def test_layouts(execute):
    aligned, fixed, _ = execute("layouts")["rows"]
    assert aligned.target_mask.sum() == 15 + 3 > fixed.target_mask.sum()


def test_own_loss(execute, smoke):
    names = execute("own_loss", smoke)
    assert names["norms"]["backbone"] > 0 == names["norms"]["diffusion_head"]
    assert names["mine"].log[-1]["smooth"] < 0.7 * names["plain"].log[-1]["smooth"]
    assert names["mine"].name != names["plain"].name


def test_own_head(execute, smoke):
    names = execute("own_head", smoke)
    losses = [line["next_frame"] for line in names["trial"].log if "next_frame" in line]
    assert losses[-1] < 0.7 * losses[0]
    assert names["predicted"].shape == (-(-len(names["audio"]) // 3200), 64)
    assert names["predicted"].std(axis=0).mean() > 0.01


@pytest.mark.slow
def test_cycle_consistency(execute):
    alone, cycle = execute("cycle_consistency")["missed"].values()
    assert cycle < alone / 2


@pytest.mark.slow
def test_mean_flow(execute):
    missed = execute("mean_flow")["missed"]
    assert missed["student, 1 step"] < 0.5 * missed["teacher, 1 step"]

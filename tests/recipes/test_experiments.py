import pytest

from tests.conftest import ROOT
from unistream_jax.cli.main import main
from unistream_jax.errors import UserError
from unistream_jax.recipes.overrides import load_experiment
from unistream_jax.unistream.layouts import FixedRatioLayout

SMOKE = ROOT / "experiments/smoke.py"
EXPERIMENTS = sorted(
    p for f in ("", "ablations", "paper") for p in (ROOT / "experiments" / f).glob("*.py")
)


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.name)
def test_every_experiment_ends_in_what_a_user_takes_away(path):
    assert load_experiment(path).stages[-1].name.startswith(("export", "corpus", "aligner"))


def test_overrides_are_typed_and_applied_together():
    experiment = load_experiment(
        SMOKE,
        [
            "seed=3",
            "tts.training.learning_rate=1e-2",
            "tts.model.backbone.heads=3",
            "tts.model.backbone.kv_heads=3",
            "tts.model.backbone.width=48",
            'tts.tts.layout={"kind": "fixed_ratio"}',
            "tts.tts.layout.tokens=4",
            "unified.asr_teacher=none",
            "parallelism.pmap=true",
            "tokenizer.loss_weights.kl=0.5",
        ],
    )
    assert (experiment.seed, experiment.parallelism.pmap) == (3, True)
    assert experiment["tts"].training.learning_rate == 0.01
    assert experiment["tts"].tts.layout == FixedRatioLayout(tokens=4)
    assert experiment["tokenizer"].loss_weights == {"mel": 5, "kl": 0.5}
    assert experiment["unified"].teachers == {"tts": "tts"}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("tts.training.step=5", "did you mean tts.training.steps"),
        ("unifed.rows=5", "did you mean unified"),
        ("tts.training.steps=many", "steps=many: Input should be a valid integer"),
        ("tts.training.steps=0", "tts.training: steps must be above 0"),
        ("tts.training.learning_rate=nan", "must be above 0"),
        ("tts.training.optimizer=sgd", "'adamw' or 'muon'"),
        ('tts.training={"steps": 5, "rate": 1}', "rate"),
        ('tts.tts.layout={"tokens": 4, "words": 2}', "tts.tts.layout"),
        ("tts.training.steps.x=1", "no settings below"),
        ("unified.tts_teacher=nobody", "no earlier stage"),
        ("seed", "name=value"),
    ],
)
def test_a_wrong_override_is_one_line_that_names_the_file(override, cause):
    with pytest.raises(UserError, match=f"^{SMOKE}: [^\n]*{cause}[^\n]*$"):
        load_experiment(SMOKE, [override])


@pytest.mark.parametrize(
    ("source", "cause"),
    [("x = 1", ": must define"), ("\n1 / 0", ":2: ZeroDivisionError"), ("def", ": SyntaxError")],
)
def test_a_broken_experiment_file_is_named(tmp_path, source, cause):
    (tmp_path / "e.py").write_text(source)
    with pytest.raises(UserError, match=f"e.py{cause}"):
        load_experiment(tmp_path / "e.py")


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "tts").mkdir()
    (tmp_path / "tts/notes.txt").touch()
    assert main(["train", str(SMOKE), "--workdir", str(tmp_path)]) == 1
    assert "not a unistream stage folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["tts", "notes.txt"]

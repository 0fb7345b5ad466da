"""Opens what release 0.1.0 wrote. `fixtures/0.1.0/make.py` measures with these functions too."""

import contextlib
import json
import tarfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from unistream_jax.cli.main import main
from unistream_jax.data.shards import DataSet

TESTS = Path(__file__).resolve().parent


def command(*arguments):
    assert main([*map(str, arguments)]) == 0


def first_hum(folder):
    return DataSet(folder)["train"].audio(0), 24_000


def loudness(audio):
    """The RMS of each 0.13 s, which rounding moves far less than it does phases."""
    blocks = np.pad(audio, (0, -len(audio) % 3200)).reshape(-1, 3200)
    return np.sqrt((blocks**2).mean(axis=1)).tolist()


def logged(stage):
    return [json.loads(line) for line in (stage / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    """A data set's labels, and a checksum of every other record."""
    data, utterances = DataSet(folder), []
    for name, split in data.splits.items():
        columns = {path.name.split(".")[1] for path in Path(folder).glob(f"{name}.*.array_record")}
        for n, label in enumerate(split.labels):
            words = [[word.text, word.start, word.end] for word in label.words or ()]
            records = {x: zlib.crc32(split.read(x, n)) for x in sorted(columns - {"labels"})}
            if "audio" in columns:
                records["audio"] = zlib.crc32(np.round(split.audio(n) * 2**15).astype("<i2"))
            described = name, label.id, label.speaker, label.samples, label.language
            utterances.append([*described, words, records])
    return {"fingerprint": data.fingerprint, "utterances": utterances}


@contextlib.contextmanager
def unpacked(system, folder):
    """Enters a fresh copy of the system's files, and gives what the release computed from them."""
    with tarfile.open(TESTS / f"fixtures/0.1.0/{system}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with contextlib.chdir(folder):
        yield json.loads(Path("expected.json").read_text())


def assert_loudness(audio, expected):
    np.testing.assert_allclose(loudness(audio), expected, rtol=0.02, atol=1e-4)


def resume(train, *more):
    """Finishes the work folder, and gives what its interrupted stage has logged since."""
    stage = Path("work", train["stage"])
    finished = [path for path in Path("work").glob("*/*/*") if not path.is_relative_to(stage)]
    written, before = [path.stat().st_mtime_ns for path in finished], logged(stage)
    experiment, *overrides = train["arguments"]
    command("train", TESTS.parent / experiment, *overrides, *more, "--workdir", "work")

    assert [path.stat().st_mtime_ns for path in finished] == written
    assert not list(Path("work").glob("*/superseded-*"))
    assert logged(stage)[: train["saved"]] == before  # It holds timings, so no step ran again.
    log = logged(stage)[train["saved"] :]
    assert_logged(log, train["log"], "step", "learning_rate", "skipped")
    return log


def assert_logged(log, expected, *names):
    for name in names:
        found, wanted = ([line[name] for line in each] for each in (log, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-3, err_msg=name)


def assert_weights(folder, expected, atol):
    found, wanted = (load_file(Path(each, "model.safetensors")) for each in (folder, expected))
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=atol, err_msg=name)


def assert_evaluation_resumes(arguments):
    """The journal holds timings, so equal ones show that the work was not done again."""
    result = Path("evaluation/result.json")
    before = json.loads(result.rename("released.json").read_text())
    command(*arguments)
    after = json.loads(result.read_text())
    for name in ("utterances", "wer", "cer", "real_time_factor"):
        assert after[name] == before[name], name
    assert [item["heard"] for item in after["items"]] == [item["heard"] for item in before["items"]]
    command("eval", "compare", "--baseline", "released.json", "--candidate", "evaluation")

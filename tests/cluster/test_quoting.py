import json
import os
import re
import subprocess

from hypothesis import example, given
from hypothesis import strategies as st

from tests.cluster.launching import AWKWARD, EXPERIMENT
from unistream_jax.cluster import container
from unistream_jax.cluster import job as shell
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.job import Job, folder_name, sweep_points

PIECES = [*" '\"`\\\n\r\t!#;*~,=/a1é\udcff", "$(", ")", "$$", "$'", "%j", "{}", "\\u0024", ".."]
TEXT = st.lists(st.sampled_from(PIECES) | st.characters(min_codepoint=1, codec="utf-8")).map(
    "".join
)


def job(**fields):
    plain = {"name": "a", "workdir": "/w", "experiment": EXPERIMENT}
    return Job(hardware=parse_hardware("cpu"), **plain | fields)


@given(st.lists(TEXT, min_size=1))
@example([AWKWARD, ""])
def test_bash_reads_back_the_same_words(words):
    line = shell.join(words)
    assert line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, words))


@given(TEXT)
def test_a_parcel_gives_kubernetes_nothing_to_expand(text):
    parcel = container.pack(job(overrides=(text,), environment={"NOTE": text}))
    assert "$" not in parcel
    contents = json.loads(parcel)
    assert contents["arguments"][-1] == contents["environment"]["NOTE"] == text


@given(TEXT)
@example("9" * 80)
@example("a" * 30 + " b")
def test_any_name_gives_a_valid_label(name):
    label = job(name=name).label
    assert re.fullmatch("[a-z][a-z0-9-]{0,38}[a-z0-9]", label)
    assert label != job(name=name, workdir="/other").label


@given(st.lists(TEXT, min_size=1, unique=True))
@example(["a b", "a_b", "a/b", "x" * 300, "x" * 301])
def test_every_sweep_value_arrives_and_has_its_own_folder(values):
    points = sweep_points({"text": json.dumps(values)})
    assert points == [(f"text={value}",) for value in values]
    names = set(map(folder_name, points))
    assert len(names) == len(values)
    assert all(re.fullmatch(r"[\w.=+,-]{1,200}", name, re.ASCII) for name in names)

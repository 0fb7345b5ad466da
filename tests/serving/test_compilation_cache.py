"""The library keeps its compiled programs on disk, and leaves JAX's settings as it found them."""

import json
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tests.toys import TEXT
from tests.unistream.test_sessions import CONFIG, PARAMS
from unistream_jax.compilation import compilation_cache
from unistream_jax.weights.model_folder import ModelFolder

DIRECTORY, MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The library's cache folder, in a process that has set up no cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = {name: jax.config.values[name] for name in (DIRECTORY, MIN_SECONDS)}
    jax.config.update(DIRECTORY, None)
    jax.config.update(MIN_SECONDS, 0)
    reset_cache()
    yield tmp_path / "unistream/xla"
    for setting in before.items():
        jax.config.update(*setting)
    reset_cache()


def compile_one(number):
    jax.jit(lambda x: number * x + 1).lower(np.ones(7)).compile()


def test_only_what_a_block_compiles_is_stored_even_if_it_fails(cache):
    before = jax.config.values
    with pytest.raises(KeyError), compilation_cache():
        jax.config.update(MIN_SECONDS, 0)
        compile_one(2)
        raise KeyError
    compile_one(3)
    assert len(list(cache.glob("*-cache"))) == 1 and jax.config.values == before


def test_a_cache_that_the_user_set_up_is_left_alone(cache, tmp_path):
    jax.config.update(DIRECTORY, str(tmp_path / "own"))
    before = jax.config.values
    with compilation_cache():
        assert jax.config.values == before
        compile_one(4)
    assert jax.config.values == before and list(tmp_path.glob("own/*")) and not cache.exists()


def test_the_cache_stays_on_until_the_last_threads_block_ends(cache):
    entered, leave = threading.Event(), threading.Event()

    @compilation_cache()
    def work():
        entered.set()
        leave.wait(60)

    with compilation_cache():
        (other := threading.Thread(target=work)).start()
        entered.wait(60)
    during = jax.config.values[DIRECTORY]
    leave.set()
    other.join()
    assert during == str(cache) and jax.config.values[DIRECTORY] is None


def test_a_block_that_compiles_nothing_logs_nothing(cache, caplog):
    with caplog.at_level("INFO", "jax"), compilation_cache():
        pass
    assert not caplog.records


PROGRAM = """
import json, sys, jax, numpy as np
before, events = jax.config.values, []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
import unistream_jax as us
model = us.load(sys.argv[1])
asr = model.listen()
asr.feed(np.zeros(30_000), 24_000)
changed = [name for name, value in before.items() if jax.config.values[name] != value]
asr.close()
model.synthesize("do")
changed += [name for name, value in before.items() if jax.config.values[name] != value]
print(json.dumps([changed, events.count("cache_hits")]))
"""


def test_sessions_change_no_setting_and_a_second_process_starts_warm(tmp_path):
    ModelFolder(vars(CONFIG), PARAMS, TEXT).save(tmp_path / "model")
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model"]
    cold, warm = (json.loads(subprocess.check_output(command, env=environment)) for _ in "12")
    assert cold == [[], 0] and warm[0] == [] and warm[1] >= 2  # The ASR step and the TTS step.

import itertools
import json

import numpy as np
import pytest

from unistream_jax import check
from unistream_jax.cli.main import main
from unistream_jax.layers import flash_attention


@pytest.mark.slow
def test_every_check_passes_at_toy_size_on_two_devices(unistream):
    result = unistream("check", "--json", JAX_NUM_CPU_DEVICES="2", HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout.decode() + result.stderr.decode()
    rows = json.loads(result.stdout)["checks"]
    names = " | ".join(row["name"] for row in rows)
    for part in ("window", "2 devices", "bf16 step", "loss", "ASR", "FlashTTS", "CycleCodec"):
        assert part in names
    assert [row["unit"] for row in rows if row["limit"] is None and row["value"] > 0] == [
        *("ms", "% MFU", "s", "ms", "real-time factor")
    ]


@pytest.mark.cpu
def test_a_wrong_kernel_and_a_crash_fail_and_the_rest_still_run(monkeypatch, capsys):
    real = flash_attention.Packing.key_ranges
    wider = lambda self: real(self.replace(window=self.window + 4))  # noqa: E731
    monkeypatch.setattr(flash_attention.Packing, "key_ranges", wider)
    monkeypatch.setattr(check, "_mel_error", lambda: 1 / 0)
    first = list(itertools.islice(check._checks("toy"), 3))
    not_a_number = first[0]._replace(name="overflow", measure=lambda: np.nan)
    monkeypatch.setattr(check, "_checks", lambda size: [*first, not_a_number])
    assert main(["check"]) == 1
    out, err = capsys.readouterr()
    plain, window, mel, overflow = out.splitlines()[3:]
    assert plain.endswith("ok") and window.endswith("FAILED") and overflow.endswith("FAILED")
    assert "FAILED  ZeroDivisionError" in mel and "3 of 4 checks failed" in err

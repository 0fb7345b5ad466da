"""Plays `python -m unistream_jax`: records what reached it, then acts as $ACT says for its rank."""

import json
import os
import signal
import sys
import time
from pathlib import Path

rank = int(os.environ.get("UNISTREAM_RANK", "0"))
acts = os.environ.get("ACT", "0").split(",")
act = acts[rank % len(acts)]
records = Path(os.environ["RECORDS"])


def save_slowly(*_):
    time.sleep(0.5)
    (records / f"saved-{rank}").touch()
    sys.exit(143)


signal.signal(signal.SIGTERM, save_slowly if act == "train" else signal.SIG_IGN)
record = {
    "arguments": sys.argv[1:],
    "source": Path(sys.argv[2]).read_text(),
    "environment": dict(os.environ),
    "pid": os.getpid(),
}
draft = records / f"{time.time_ns()}-{rank}"
draft.write_text(json.dumps(record))
draft.rename(draft.with_suffix(".json"))
if not act.isdigit():
    time.sleep(60)
sys.exit(int(act))

"""The command `unistream check`."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Literal

from tyro.conf import FlagCreatePairsOff

from unistream_jax.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Check:
    """Check that this machine's devices compute right results, and time them."""

    size: Literal["toy", "1.5b"] | None = None
    """The model to time, with random weights. By default 1.5b, or toy on a CPU."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""

    def run(self) -> None:
        from unistream_jax.train.allocator import tune_allocators

        tune_allocators()
        import jax

        from unistream_jax.check import machine, run_checks, table
        from unistream_jax.progress import say

        if on_cpu := jax.default_backend() == "cpu":
            say("JAX uses no accelerator here; one needs the cuda, cuda12 or tpu extra")
        rows = run_checks(self.size or ("toy" if on_cpu else "1.5b"))
        if self.json:  # JSON has no NaN.
            finite = (r.value if math.isfinite(r.value or 0) else None for r in rows)
            found = [
                asdict(row) | {"value": value, "failed": row.failed}
                for row, value in zip(rows, finite, strict=True)
            ]
            print(json.dumps({"machine": machine(), "checks": found}))
        else:
            print(table(rows))
        if failed := [row.name for row in rows if row.failed]:
            raise UserError(f"{len(failed)} of {len(rows)} checks failed; the first: {failed[0]}")

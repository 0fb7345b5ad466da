"""An experiment whose one stage writes down what reached it. $(HOME) and $$ must survive here."""

import json
import os
from dataclasses import dataclass
from typing import ClassVar

from unistream_jax.recipes.experiment import Experiment, Stage


@dataclass(frozen=True, kw_only=True)
class Record(Stage):
    text: str = ""
    number: int = 0
    output: ClassVar[str] = "record.json"

    def run(self, run):
        record = {"text": self.text, "number": self.number, "note": os.environ.get("NOTE")}
        run.output(self.name).write_text(json.dumps(record))


def experiment():
    return Experiment((Record(name="record"),))

"""Publishes one stage's model as the experiment's result."""

from dataclasses import dataclass

from unistream_jax.recipes.experiment import Run, Stage


@dataclass(frozen=True, kw_only=True)
class ExportStage(Stage):
    name: str = "export"
    model: str = "unified"
    output = "unistream"

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.model,)

    def run(self, run: Run) -> None:
        run.model(self.model).save(run.output(self.name))

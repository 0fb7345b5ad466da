"""Publishes the experiment's result."""

from dataclasses import dataclass, replace

from unistream_jax.errors import UserError
from unistream_jax.recipes.experiment import Run, Stage
from unistream_jax.weights.model_folder import FORMAT, ModelFolder


@dataclass(frozen=True, kw_only=True)
class ExportStage(Stage):
    """Publishes the stage `model`'s networks, with those of the stages in `parts` added.

    Such a part may be a vocoder. Each system has a subclass, which names the folder after it.
    """

    name: str = "export"
    model: str
    parts: tuple[str, ...] | None = None
    output = "model"
    output_format = FORMAT

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.model, *(self.parts or ()))

    def assemble(self, run: Run) -> ModelFolder:
        whole = run.model(self.model)
        for part in map(run.model, self.parts or ()):
            whole = replace(whole.with_parts(**part.networks), params=whole.params | part.params)
        on_mel = any(getattr(part, "on_mel", False) for part in whole.parts.values())
        if "vocoder" in whole.parts and not on_mel:
            raise UserError(
                f"{self.name}: '{self.model}' makes no mel frames for a vocoder to play"
            )
        return whole.without("discriminators")

    def check(self, run: Run) -> None:
        self.assemble(run)

    def run(self, run: Run) -> None:
        whole = self.assemble(run)
        data = tuple(sorted({*whole.trained_on, *run.trained_on(self)}))
        replace(whole, trained_on=data).save(run.output(self.name))

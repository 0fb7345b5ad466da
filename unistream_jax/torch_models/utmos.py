"""UTMOS22, the strong learner: a predicted mean opinion score from 1 to 5."""

from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.torch_models.loading import model_input, on_best_device


class Utmos:
    name = "utmos"

    def __init__(self) -> None:
        self._torch = import_extra("torch", "judges", self.name)
        library = import_extra("utmos_pytorch", "judges", self.name)
        try:
            self._device, self._model = on_best_device(
                self._torch,
                self.name,
                lambda device: (device, library.UTMOSScoreTorch(device=device)),
            )
        except Exception as error:  # Offline, refused or out of disk: each has its own type.
            raise UserError(f"{self.name}: cannot be loaded ({first_line(error)})") from None

    def rate(self, samples: Samples) -> float:
        """Scores the first minute. Clips are not batched, since padding would shift the score."""
        audio = self._torch.tensor(model_input(samples), device=self._device)
        return float(self._model.score(audio[None])[0])

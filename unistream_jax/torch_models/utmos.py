"""UTMOS22, the strong learner: a predicted mean opinion score from 1 to 5."""

import numpy as np

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.torch_models.device import on_best_device

_RATE = 16_000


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
        """Of the first minute. One clip at a time, since padding would shift the score."""
        audio = resample(samples, SAMPLE_RATE, _RATE)[: 60 * _RATE]
        audio = np.pad(audio, (0, max(0, _RATE // 10 - len(audio))))
        return float(self._model.score(self._torch.tensor(audio, device=self._device)[None])[0])

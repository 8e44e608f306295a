"""`callbacks=ema`."""

from lightning.pytorch import Callback

from sft_app.errors import InputError


class EMA(Callback):
    """Keeps an exponential moving average of the trained weights, which is then what is validated and exported.

    Args:
        decay: The average's share in each update. After n updates it is at most (1 + n) / (10 + n).
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not (isinstance(decay, float) and 0 < decay < 1):
            raise InputError(f"The decay of EMA is {decay!r}. Use a number between 0 and 1, such as 0.999.")
        self.decay = decay

"""What every kind of clip is read as."""

from typing import NamedTuple

from torch import Tensor


class Frame(NamedTuple):
    """One picture of a clip.

    Attributes:
        image: RGB, uint8 `[3, H, W]`, as a player shows it: upright, and with square pixels.
        time: When it appears, in seconds from the clip's start. None for a TIFF's page or a photograph.
        duration: How long it is shown according to the file, in seconds, or 0 where there is no `time`.
    """

    image: Tensor
    time: float | None = None
    duration: float = 0.0

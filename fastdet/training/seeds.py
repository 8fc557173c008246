"""Every random draw of a run is seeded from where in the run it happens, so no generator state is ever saved."""

from enum import IntEnum

import numpy as np


class Draw(IntEnum):
    WEIGHTS = 0
    ORDER = 1
    AUGMENTATION = 2
    SAMPLING = 3


def seed_for(seed: int, draw: Draw, *position: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(draw, *position)).generate_state(1)[0])

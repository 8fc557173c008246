"""An exponential moving average (EMA) of the weights, which detects better than those of any one step."""

import copy
from collections.abc import Callable

from torch import Tensor

from fastdet.models import Detector
from fastdet.training.flat import FlatModel


class WeightAverage:
    """`model` is a copy of the one that trains, and follows its weights and floating-point buffers."""

    def __init__(self, live: Detector, decay: float, flatten: Callable[[Detector], FlatModel]) -> None:
        self._live, self._decay = live, decay
        self.model = copy.deepcopy(live)
        self.flat = flatten(self.model)
        self.model.eval()
        saved = live.state_dict()
        # The buffers of layers that train, other than batch norms. fastdet's own models have none.
        self._others = [name for name in self.flat.other_buffers if name in saved and saved[name].is_floating_point()]
        self.tensors = [self.flat.values, *map(self.model.get_buffer, self._others)]

    def weight_at(self, step: int) -> float:
        """The decay warms up to `decay`. Until then the average spans about the last ninth of the steps so far."""
        return 1 - min(self._decay, step / (step + 9))

    def update(self, live: FlatModel, weight: Tensor) -> None:
        for own, target in zip(self.tensors, [live.values, *map(self._live.get_buffer, self._others)], strict=True):
            own.lerp_(target, weight.to(own.dtype))

    def state(self) -> dict[str, Tensor]:
        """A checkpoint's own weights are the average, so those that train are part of the run's state."""
        return {f"live/{name}": tensor for name, tensor in self._live.state_dict().items()}

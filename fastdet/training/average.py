"""A moving average of the weights, which detects better than those of any one step."""

import copy

from torch import Tensor

from fastdet.models import Detector
from fastdet.ops.private_torch import lerp_all_


class WeightAverage:
    """`model` is a copy of the one that trains, and follows its weights and batch statistics."""

    def __init__(self, live: Detector, decay: float) -> None:
        self.model, self._decay = copy.deepcopy(live).eval(), decay
        self._live, own = live.state_dict(), self.model.state_dict()
        moving = [name for name, tensor in own.items() if tensor.is_floating_point()]
        self.tensors, self._targets = ([tensors[name] for name in moving] for tensors in (own, self._live))

    def update(self, step: int) -> None:
        """Until it reaches `decay`, it remembers about a ninth of the steps so far, and so forgets the start."""
        lerp_all_(self.tensors, self._targets, 1 - min(self._decay, step / (step + 9)))

    def state(self) -> dict[str, Tensor]:
        """A checkpoint's own weights are the average, so those that train are part of the run's state."""
        return {f"live/{name}": tensor for name, tensor in self._live.items()}

"""The trainer's step, for a loop of your own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.checks import check_batch, checked_targets
from fastdet.models import Detector, Targets
from fastdet.training.settings import Settings
from fastdet.training.trainer import Inputs, Trainer

_FEWEST_ROWS = 32  # targets are padded to this many rows times a power of 4, so that few graphs serve a run


class TrainingStep:
    """A model's whole training step as one call: forward, backward, clipping, the schedule and the update.

    Its call takes what `Collate` makes, from any device: a float `batch [B, 3, H, W]` of RGB in 0 to 1, `image_sizes`
    and `targets`, as for `Detector.forward`. `B` must be a multiple of the settings' `accumulate`. It returns the
    loss's terms by name and their sum as `total`, as scalars on the model's device.

    On a GPU it replays one CUDA graph for each shape of batch, and never waits for the device. A step whose loss or
    gradient is not finite changes nothing. Under torchrun it averages the processes' gradients, and runs eagerly.

    Args:
        model: A detector on its device, which trains in place. Do not move or cast it afterwards.
        settings: The training settings. Only the optimiser, schedule, precision, `accumulate`, `seed` and
            `average_decay` are used.
        graphs: False runs every step eagerly.

    Attributes:
        steps_done: The number of steps taken, which is the position in the learning rate's schedule.
    """

    def __init__(self, model: Detector, settings: Settings, *, graphs: bool = True) -> None:
        self._trainer = Trainer(model, settings, graphs=graphs)
        self._trainer.cache = None
        self.steps_done = 0

    @property
    def result(self) -> Detector:
        """The model to validate and save: the moving average if the settings keep one, and else the model itself."""
        return self._trainer.result

    def __call__(
        self, batch: Tensor, image_sizes: Tensor, targets: Targets | Sequence[Mapping[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Trains on one batch, and returns its losses."""
        model, parts = self._trainer.model, self._trainer.settings.accumulate
        if self.steps_done >= self._trainer.settings.steps:
            raise FastdetError(f"the schedule has ended: the settings' steps are {self._trainer.settings.steps}")
        batch, image_sizes, targets = (_moved(value, model.device) for value in (batch, image_sizes, targets))
        check_batch(batch, image_sizes, model.device)
        if len(batch) == 0 or len(batch) % parts:
            raise FastdetError(f"a batch of {len(batch)} does not divide into {parts} accumulated part(s)")
        boxes, labels, counts = checked_targets(targets, len(batch), model.config.num_classes, model.device)
        rows = _FEWEST_ROWS
        while rows < labels.shape[1]:
            rows *= 4
        spare = rows - labels.shape[1]
        columns = batch, image_sizes, F.pad(boxes, (0, 0, 0, spare)), F.pad(labels, (0, spare)), counts
        chunks = zip(*(column.chunk(parts) for column in columns), strict=True)
        if not model.training:
            model.train()
        losses = self._trainer.step(self.steps_done, [Inputs(x, sizes, Targets(*rest)) for x, sizes, *rest in chunks])
        self.steps_done += 1
        return losses

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all that a resumed loop needs: the weights, their average, the optimiser and `steps_done`."""
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self._live().items()}
        return copies | {"steps_done": torch.tensor(self.steps_done, device="cpu")}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Continues from the `state` that `state_dict` gave for the same model and optimiser."""
        live = self._live()
        if odd := [name for name in live if name not in state or state[name].shape != live[name].shape]:
            raise FastdetError(f"the state is of another model or optimiser: it has no fitting {odd[0]}")
        for name, tensor in live.items():
            tensor.copy_(state[name])
        self.steps_done = int(state["steps_done"])

    def _live(self) -> dict[str, Tensor]:
        return {f"model/{name}": x for name, x in self.result.state_dict().items()} | self._trainer.state()


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor | Targets) else value

"""The layers that predict boxes and classes. Each predicts both at once: four deltas, then the logits."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet.nn.conv import Conv


@torch.no_grad()
def initialize_predictor(layer: nn.Conv2d | nn.Linear, num_classes: int | None = None) -> None:
    """Starts from the best constant guess: unmoved priors and, given classes, three backgrounds to one object."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.1 / math.sqrt(layer.weight[0].numel()))
    nn.init.zeros_(layer.bias)
    if num_classes is not None:
        layer.bias.view(-1, 5 + num_classes)[:, 4] = math.log(3 * num_classes)


def as_rows(output: Tensor, columns: int) -> Tensor:
    """`[B, A × columns, H, W]` as `[B, H × W × A, columns]`, which for channels_last is a view."""
    return output.permute(0, 2, 3, 1).unflatten(3, (output.shape[1] // columns, columns)).flatten(1, 3)


class MultiboxHead(nn.Module):
    """SSD's head: one 3×3 convolution for each level, which predicts deltas and logits.

    Args:
        channels: The number of channels of each level.
        priors_per_cell: The number of priors at each position, for each level.
        num_classes: The number of classes, not counting the background.
    """

    def __init__(self, channels: Sequence[int], priors_per_cell: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.columns = 5 + num_classes
        convs = [Conv(c, n * self.columns, 3, padding=1) for c, n in zip(channels, priors_per_cell, strict=True)]
        for conv in convs:
            initialize_predictor(conv, num_classes)
        self.predictors = nn.ModuleList(convs)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Predicts from `levels`, each `[B, C, h, w]`.

        Returns:
            Deltas `[B, P, 4]` and logits `[B, P, 1 + classes]`. Priors go by level, then as `tile_boxes` orders them.
        """
        rows = torch.cat([as_rows(conv(x), self.columns) for conv, x in zip(self.predictors, levels, strict=True)], 1)
        return rows[..., :4], rows[..., 4:]


class BoxHead(nn.Module):
    """Two fully connected layers on pooled RoIs. Returns deltas `[R, 4]`, shared by all classes, and logits.

    `fc1` reads a RoI in (row, column, channel) order, as channels_last RoIAlign writes it.
    """

    def __init__(self, channels: int, side: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.channels, self.order = channels, (0, 2, 3, 1)
        self.fc1 = nn.Linear(channels * side**2, width)
        self.fc2 = nn.Linear(width, width)
        self.predictor = nn.Linear(width, 5 + num_classes)
        for layer in (self.fc1, self.fc2):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        initialize_predictor(self.predictor, num_classes)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = F.relu(self.fc1(pooled.permute(self.order).flatten(1)), inplace=True)
        rows = self.predictor(F.relu(self.fc2(hidden), inplace=True))
        return rows[:, :4], rows[:, 4:]

    def read_channels_first(self) -> None:
        """Reorders `fc1` so that NCHW RoIs need no copy. Its weights then differ from a checkpoint's."""
        self.fc1.weight.data = self.fc1.weight.data.unflatten(1, (-1, self.channels)).mT.flatten(1)
        self.order = (0, 1, 2, 3)

"""AOD-Net (Li, Peng, Wang, Xu and Feng, 2017), which folds transmission and airlight into one learnt map, K."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastdet.dehaze.dark_channel import estimate_airlight
from fastdet.errors import FastdetError
from fastdet.files import write_atomically
from fastdet.tensor_files import checksum, open_tensors

_KEY = "fastdet_dehazer"
_KINDS = {False: "aod-net-1", True: "aod-net-published-1"}


class AODNet(nn.Module):
    """Dehazes `[B, 3, H, W]` RGB in 0 to 1 as `K · (hazy - 1) + 1`, with five convolutions of three filters each.

    Args:
        published: Builds the network exactly as its authors published it. That version learns the brightness of the
            synthetic fog, and darkens real fog, which is often dimmer. By default the image is divided by its airlight
            first, which avoids this.
    """

    def __init__(self, published: bool = False) -> None:
        super().__init__()
        self.published = published
        shapes = ((3, 1), (3, 3), (6, 5), (6, 7), (12, 3))
        convs = [nn.Conv2d(inputs, 3, kernel, padding=kernel // 2) for inputs, kernel in shapes]
        # A layer this narrow cannot afford a dead ReLU, so every unit starts active, and K near 1: no change.
        for conv, bias in zip(convs, (0.5, 0.5, 0.5, 0.5, 1.0), strict=True):
            assert conv.bias is not None
            nn.init.normal_(conv.weight, std=0.3 / conv.weight[0].numel() ** 0.5)
            nn.init.constant_(conv.bias, bias)
        self.convs = nn.ModuleList(convs)

    def forward(self, images: Tensor, airlight: Tensor | None = None) -> Tensor:
        """Dehazes a batch.

        Args:
            images: Float `[B, 3, H, W]` RGB in 0 to 1.
            airlight: `[B, 3, 1, 1]`. Pass it for crops, which are too small to estimate it from. The published network
                does not use it.

        Returns:
            The same shape and dtype as `images`. In eval mode it is clamped to 0 to 1.
        """
        if self.published:
            clear = self._restore(images).relu()
        else:
            airlight = estimate_airlight(images) if airlight is None else airlight
            clear = self._restore(images / airlight) * airlight
        return clear if self.training else clear.clamp(0, 1)

    def _restore(self, images: Tensor) -> Tensor:
        first = self.convs[0](images).relu()
        second = self.convs[1](first).relu()
        third = self.convs[2](torch.cat([first, second], 1)).relu()
        fourth = self.convs[3](torch.cat([second, third], 1)).relu()
        k = self.convs[4](torch.cat([first, second, third, fourth], 1)).relu()
        return k * (images - 1) + 1

    def save(self, path: str | Path) -> None:
        """Writes the weights to `path` atomically, as safetensors."""
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        kind = _KINDS[self.published]
        metadata = {_KEY: kind, "checksum": checksum(kind, weights, weights.__getitem__)}
        write_atomically(Path(path), safetensors.torch.save(weights, metadata))

    @classmethod
    def load(cls, path: str | Path) -> "AODNet":
        """The network that `save` wrote to `path`, on the CPU and in eval mode."""
        try:
            with open_tensors(path) as file:
                if (kind := (metadata := file.metadata() or {}).get(_KEY)) not in _KINDS.values():
                    raise ValueError("it holds another kind of model")
                if "checksum" in metadata and metadata["checksum"] != checksum(kind, file.keys(), file.get_tensor):
                    raise ValueError("it is damaged, as its checksum does not match its content")
            network = cls(published=kind == _KINDS[True])
            network.load_state_dict(safetensors.torch.load(Path(path).read_bytes()))
        except (safetensors.SafetensorError, ValueError, RuntimeError) as error:
            raise FastdetError(f"{path}: not AOD-Net weights from `fastdet train-dehazer`: {error}") from error
        return network.eval()

"""A detector prepared for inference: folded, in the form that suits its device, and on a GPU one CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.checks import check_batch
from fastdet.inference.cuda_graph import GraphCache
from fastdet.inference.forms import default_form, fastest, in_form, try_forms
from fastdet.inference.inputs import Images
from fastdet.inference.predict import predict_images
from fastdet.inference.protocol import Network
from fastdet.nn.boxes import Candidates, Detections


class OptimizedDetector:
    """What `Detector.optimize()` returns. It detects as the model did at that moment, in `dtype`, on its device.

    Its call takes the `batch` and `image_sizes` of `Detector.forward`, and returns `Detections`.

    It is not an `nn.Module` on purpose. Its weights are a private copy that nothing can train, load, move or save, so
    the folded and packed forms can neither go stale nor end up in a checkpoint.

    `form` is what it runs, and `trials` what a GPU timed to choose that. Printing it shows both.

    Args:
        model: The detector to copy.
        dtype: As for `Detector.optimize`.
        tune: As for `Detector.optimize`.
    """

    def __init__(self, model: Network, dtype: torch.dtype | None = None, tune: bool = True) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise FastdetError(f"dtype must be a floating-point torch dtype, got {dtype!r}")
        self.name, self.config, self.class_names = model.name, model.config, list(model.class_names)
        self.device, self.dtype = model.device, dtype or model.dtype
        repeatable = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        tune = tune and _has_graphs(self.device) and not repeatable
        with self._inference():
            self.trials = try_forms(model, self.dtype) if tune else []
            self.form = fastest(self.trials) or default_form(model, self.dtype)
            self._model = in_form(model, self.dtype, self.form)
        self._graphs = GraphCache(self._model, self.device, search=tune) if _has_graphs(self.device) else None

    def __str__(self) -> str:
        heading = f"{self.name} on {self.device} in {str(self.dtype).removeprefix('torch.')}: {self.form}"
        return "\n  ".join([heading, *map(str, self.trials)])

    def __call__(self, batch: Tensor, image_sizes: Tensor | None = None) -> Detections:
        """As the model's own call. The result is the caller's to keep: later calls do not overwrite it."""
        check_batch(batch, image_sizes, self.device)
        inputs = (batch,) if image_sizes is None else (batch, image_sizes)
        with self._inference():
            run = self._model if self._graphs is None or len(batch) == 0 else self._graphs
            return Detections(*run(*inputs))

    def predict(self, images: Images, batch_size: int | None = None) -> list[dict[str, Tensor]]:
        """As `Detector.predict`: a dict for each of the `images`, run `batch_size` at a time."""
        return predict_images(self._model, self, images, batch_size)

    def network(self, batch: Tensor, image_sizes: Tensor | None = None) -> Candidates:
        """The first part of a call, outside any graph: `Detector.network` of `batch` and `image_sizes`."""
        with self._inference():
            return self._model.network(batch, image_sizes)

    def postprocess(self, candidates: Candidates) -> Detections:
        """The second part of a call, outside any graph: `Detector.postprocess` of `candidates`."""
        with self._inference():
            return self._model.postprocess(candidates)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that `predict` resizes an image of `height` and `width` to."""
        return self._model.input_size(height, width)

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that `predict` pads a resized image of `height` and `width` to."""
        return self._model.padded_size(height, width)

    def state_dict(self) -> NoReturn:
        """Always raises: save the model that this was made from."""
        raise FastdetError("an optimized detector cannot be saved or copied: use the model that it was made from")

    def __getstate__(self) -> NoReturn:
        self.state_dict()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """The same modes whatever the caller's, since a graph outlives the call that captured it."""
        plain = nullcontext() if self.device.type == "meta" else torch.autocast(self.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), plain:
            yield


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"

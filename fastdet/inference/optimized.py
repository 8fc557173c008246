"""A detector prepared for inference: folded, configured for its device, and on a GPU run as one CUDA graph."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastdet.devices import has_graphs
from fastdet.errors import FastdetError
from fastdet.inference.batching import View, frames_of, pixels_of
from fastdet.inference.checks import check_batch
from fastdet.inference.configuration import Folded, InferenceConfig, default_config
from fastdet.inference.cuda_graph import CAPTURING, GraphCache
from fastdet.inference.inputs import Images
from fastdet.inference.predict import predict_images
from fastdet.inference.protocol import Network
from fastdet.inference.transfers import Download
from fastdet.inference.tuning import Shape, Trial, Tuning, size_class, tuning_for
from fastdet.nn.boxes import Candidates, Detections

_EXAMPLE_IMAGE = (480, 640)


class _Plan(NamedTuple):
    """How batches of one size class run."""

    folded: Folded
    tuning: Tuning | None


class OptimizedDetector:
    """An inference-only snapshot of a detector, as `Detector.optimize()` returns it.

    It runs in `dtype`, on the model's device.

    Its call takes the `batch` and `image_sizes` of `Detector.forward`, and returns `Detections`.

    It is not an `nn.Module` on purpose. Its weights are a private copy that nothing can train, load, move or save, so
    the folded and packed weights can neither go stale nor end up in a checkpoint.

    Printing it shows its configuration (`form`), its `trials`, and any convolution kernel that was rejected.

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
        graphs = has_graphs(self.device) and model.capturable
        self._tunes = tune and graphs and not repeatable
        self._graphs = GraphCache(self.device, search=self._tunes) if graphs else None
        self._plans: dict[int, _Plan] = {}
        self._latest: _Plan | None = None
        with self._inference():
            if self._tunes:  # each size of batch is folded from this when it first comes
                self._model: Any = copy.deepcopy(model).cpu()  # type: ignore[attr-defined]
            else:
                self._latest = _Plan(self._folded(model, None), None)
                self._model = self._latest.folded.model

    @property
    def form(self) -> InferenceConfig:
        """The configuration that ran the latest batch. Before the first batch, the one that would run one image."""
        return self._current().folded.config

    @property
    def trials(self) -> list[Trial]:
        """The configurations that were timed on the GPU to choose `form`, in this process or an earlier one."""
        tuning = self._current().tuning
        return tuning.trials if tuning else []

    def __str__(self) -> str:
        heading = f"{self.name} on {self.device} in {str(self.dtype).removeprefix('torch.')}: {self.form}"
        tuning = self._current().tuning
        return "\n  ".join([heading, *map(str, self.trials), *(tuning.problems if tuning else [])])

    def __call__(self, batch: Tensor, image_sizes: Tensor | None = None) -> Detections:
        """Detects as the model's own call does. Later calls do not overwrite the result."""
        check_batch(batch, image_sizes, self.device)
        inputs = (batch,) if image_sizes is None else (batch, image_sizes)
        with self._inference():
            plan = self._plan((len(batch), batch.shape[2], batch.shape[3]))
            return Detections(*self._run(plan, plan.folded.model, inputs))

    def predict(self, images: Images, batch_size: int | None = None) -> list[dict[str, Tensor]]:
        """As `Detector.predict`: a dict for each of the `images`, run `batch_size` at a time."""
        largest = 0

        def start(views: Sequence[View], size: tuple[int, int]) -> Download:
            nonlocal largest
            largest = max(largest, len(views))  # a short last batch is not worth a tuning of its own
            with self._inference():
                plan = self._plan((largest, *size))
                inputs = pixels_of(views, size, self.device, **plan.folded.pixel_format), frames_of(views, self.device)
                return self._run(plan, plan.folded.detect_in_frames, inputs, copy=Download)

        return predict_images(self._model, self.device, start, images, batch_size)

    def network(self, batch: Tensor, image_sizes: Tensor | None = None) -> Candidates:
        """The first part of a call, outside any graph: `Detector.network` of `batch` and `image_sizes`."""
        with self._inference():
            return self._current().folded.model.network(batch, image_sizes)

    def postprocess(self, candidates: Candidates) -> Detections:
        """The second part of a call, outside any graph: `Detector.postprocess` of `candidates`."""
        with self._inference():
            return self._current().folded.model.postprocess(candidates)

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

    def _run(self, plan: _Plan, function: Callable[..., Any], inputs: Sequence[Tensor], copy: Any = None) -> Any:
        if self._graphs is None or len(inputs[0]) == 0 or (plan.tuning and plan.tuning.fastest is None):
            return (copy or list)(function(*(tensor.to(self.device, non_blocking=True) for tensor in inputs)))
        return self._graphs(function, *inputs, parallel=plan.folded.config.parallel, **{"copy": copy} if copy else {})

    def _current(self) -> _Plan:
        if self._latest is not None:
            return self._latest
        with self._inference():
            return self._plan((1, *self.padded_size(*self.input_size(*_EXAMPLE_IMAGE))))

    def _plan(self, shape: Shape) -> _Plan:
        if not self._tunes or shape[0] == 0:
            return self._current()
        if (size := size_class(shape)) not in self._plans:
            if torch.cuda.is_current_stream_capturing():
                if self._latest is None:
                    raise FastdetError("call an optimized detector once before you capture it in a graph of your own")
                return self._latest
            with CAPTURING:
                if size not in self._plans:
                    tuning = tuning_for(self._model, self.device, self.dtype, shape)
                    self._plans[size] = _Plan(self._folded(self._model, tuning), tuning)
                    torch.cuda.current_stream(self.device).synchronize()  # other streams may read the new weights
        plan = self._latest = self._plans[size]
        return plan

    def _folded(self, model: Network, tuning: Tuning | None) -> Folded:
        config = (tuning and tuning.fastest) or default_config(model, self.device, self.dtype)
        return Folded(model, self.device, self.dtype, config, tuning.choices if tuning else None)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """The same modes whatever the caller's, since a graph outlives the call that captured it."""
        autocasts = self.device.type != "meta" and torch.is_autocast_enabled(self.device.type)
        plain = torch.autocast(self.device.type, enabled=False) if autocasts else nullcontext()
        with torch.inference_mode(False), torch.no_grad(), plain:
            yield

"""What every detector does: detect, predict, give its losses, and be rebuilt with other options."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.devices import convolution_dtype, preferred_layout
from fastdet.errors import FastdetError
from fastdet.inference.batching import evaluating
from fastdet.inference.checks import check_batch, checked_targets
from fastdet.inference.inputs import Images
from fastdet.inference.optimized import OptimizedDetector
from fastdet.inference.predict import predict_eagerly
from fastdet.models.config import DetectorConfig
from fastdet.models.transfer import transfer_weights
from fastdet.nn.backbones import Backbone
from fastdet.nn.boxes import BoxCoder, Candidates, Detections, Targets, at_least_float
from fastdet.nn.constant import Constant
from fastdet.nn.losses import Normalizer, at_least_one
from fastdet.ops.private_torch import may_have_hooks


class Frozen(NamedTuple):
    """The output of the backbone's frozen stages for a batch.

    Attributes:
        maps: Each `[B, C, h, w]`.
        size: The batch's `(height, width)`.
    """

    maps: list[Tensor]
    size: tuple[int, int]


class Detector(nn.Module):
    """The base of every detector. `create` builds one, and `fastdet.load` reads one.

    A batch is float `[B, 3, H, W]` RGB in 0 to 1, on the model's device. Boxes are `(x1, y1, x2, y2)` in the batch's
    pixels. `image_sizes`, `[B, 2]` integers, gives the `(height, width)` of images that are padded at the right and the
    bottom. The parameters under `backbone.` are the ones that ImageNet pretrains; all others are new.

    A family sets `backbone`, and defines `candidates` and `losses`. It may override `pyramid`, `fit_pixels`,
    `fit_priors` and `coder`.

    Args:
        name: The name that the model is registered under.
        config: The model's options.
        pretrained_backbone: Asks the family to load ImageNet weights.

    Attributes:
        coder: Decodes what `network` returns.
        top_k: How many of each class's best candidates go into NMS. By default all.
        layout: The memory format of the feature maps. By default the one that suits the device and dtype.
        capturable: False keeps the model out of CUDA graphs, which replay its kernels and skip its Python.
    """

    backbone: Backbone
    coder = BoxCoder(0.1, 0.2)  # decodes what `network` returns
    top_k: int | None = None
    layout: torch.memory_format | None = None
    capturable = True

    def __init__(self, name: str, config: DetectorConfig, pretrained_backbone: bool = False) -> None:
        super().__init__()
        self.name = name
        self.config = config
        self.class_names = [str(label) for label in range(config.num_classes)]
        self.mean = Constant([[[value]] for value in config.mean])
        self.std = Constant([[[value]] for value in config.std])
        self.register_load_state_dict_post_hook(_place_constants)

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in label order from 0. It can be assigned to."""
        return self._class_names

    @class_names.setter
    def class_names(self, names: Sequence[str]) -> None:
        if isinstance(names, str) or len(names) != self.config.num_classes:
            raise FastdetError(f"class_names must be a list of {self.config.num_classes} names, got {names!r}")
        self._class_names = list(names)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self.mean.value.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the backbone's weights."""
        return next(self.backbone.parameters()).dtype

    def forward(
        self,
        batch: Tensor | Frozen,
        image_sizes: Tensor | None = None,
        targets: Targets | Sequence[Mapping[str, Tensor]] | None = None,
        *,
        normalizer: Normalizer = at_least_one,
    ) -> Any:
        """Detects, or with `targets` gives the losses. Shapes are static and the host never waits for the device.

        Args:
            batch: Float `[B, 3, H, W]` RGB in 0 to 1. With `targets`, it may be the result of `run_frozen`.
            image_sizes: `[B, 2]` integers: the `(height, width)` of each padded image. By default they fill the batch.
            targets: As for `loss`. Without them the model must be in eval mode.
            normalizer: As for `loss`.

        Returns:
            Padded `Detections`, or with `targets` the terms of `loss`.
        """
        if targets is not None:
            return self.loss(batch, targets, image_sizes, normalizer=normalizer)
        if self.training or isinstance(batch, Frozen):
            raise FastdetError("model(batch) detects only in eval mode: call model.eval(), or pass targets= to train")
        with torch.no_grad():
            return self.postprocess(self.network(batch, image_sizes))

    def levels(self, batch: Tensor, image_sizes: Tensor | None = None) -> list[Tensor]:
        """The maps `[B, C, h, w]` that the heads read, finest first, for `batch` and `image_sizes` as in `forward`."""
        return self.pyramid(self.backbone([self.normalize(batch, image_sizes)]))

    def network(self, batch: Tensor, image_sizes: Tensor | None = None) -> Candidates:
        """The first part of `forward`: from its `batch` and `image_sizes` to deltas and logits."""
        return self._candidates_in(self.levels(batch, image_sizes), batch, image_sizes)

    def postprocess(self, candidates: Candidates) -> Detections:
        """The second part of `forward`: decoding, clipping, softmax and suppression of the `candidates`."""
        config = self.config
        found = ops.multiclass_nms(
            self.coder.decode(candidates.deltas, candidates.priors, candidates.image_sizes),
            at_least_float(candidates.logits).softmax(-1)[..., 1:],
            score_threshold=config.score_threshold,
            iou_threshold=config.nms_iou,
            max_detections=config.max_detections,
            method=config.nms,
            sigma=config.nms_sigma,
            min_score=min(config.nms_min_score, config.score_threshold),
            top_k=self.top_k,
            class_agnostic=config.class_agnostic,
        )
        return Detections(*found)

    def predict(self, images: Images, batch_size: int | None = None) -> list[dict[str, Tensor]]:
        """Detects in images of any sizes. It works in either mode, and leaves the mode as it was.

        With the option `tile`, an image larger than that is cut into tiles, whose detections are merged.

        Args:
            images: One image or several. Each is a uint8 RGB tensor `[3, H, W]` on any device, a file's path, a PIL
                image, or a NumPy array `[H, W]` or `[H, W, C]` with colours in the order RGB. Rotation, grey and alpha
                are treated as by `fastdet.data.read_image`, and values of more than 8 bits are scaled by the option
                `pixel_range`.
            batch_size: How many images or tiles run at a time. By default up to 8, and fewer for large inputs or with
                few CPU threads.

        Returns:
            A list with a dict for each image: `boxes [N, 4]` in its own upright pixels, `scores [N]` and int64
            `labels [N]`, best first. They are on the image's device if it is a tensor, and otherwise on the CPU. Boxes
            and scores are fp32, or fp64 from an fp64 model.
        """
        with evaluating(self):
            return predict_eagerly(self, images, batch_size)

    def loss(
        self,
        batch: Tensor | Frozen,
        targets: Targets | Sequence[Mapping[str, Tensor]],
        image_sizes: Tensor | None = None,
        *,
        normalizer: Normalizer = at_least_one,
    ) -> dict[str, Tensor]:
        """The weighted terms whose sum is the training loss. Shapes are static and the host never waits.

        Args:
            batch: As for `forward`, or the result of `run_frozen`.
            targets: Padded `Targets`, or a dict of `boxes [N, 4]` and `labels [N]` for each image, in the batch's
                pixels.
            image_sizes: As for `forward`.
            normalizer: Each term is a sum over samples, divided by this function of their count. In distributed
                training, return the count summed over all processes, clamped to at least 1, and divided by the number
                of processes. The gradient then equals that of a single process.

        Returns:
            A scalar for each term, by name.
        """
        maps, size = batch if isinstance(batch, Frozen) else self.run_frozen(batch, image_sizes)
        images = maps[0].shape[0]
        targets = checked_targets(targets, images, self.config.num_classes, self.device)
        levels = self.pyramid(self.backbone(maps, start=self.backbone.frozen_stages))
        return self.losses(levels, size, self._sizes(image_sizes, images, size), targets, normalizer)

    def run_frozen(self, batch: Tensor, image_sizes: Tensor | None = None) -> Frozen:
        """Runs the stages that never train, on `batch` and `image_sizes` as in `forward`.

        `loss` takes the result in place of the batch, so it can be cached.
        """
        maps = self.backbone([self.normalize(batch, image_sizes)], stop=self.backbone.frozen_stages)
        return Frozen(maps, (batch.shape[2], batch.shape[3]))

    def normalize(self, batch: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """The backbone's input for `batch` and `image_sizes` as in `forward`.

        Returns:
            `[B, 3, h, w]` in the model's dtype: standardised, zero in the padding, and of a size and layout that suit
            it.
        """
        check_batch(batch, image_sizes, self.device)
        pixels = (batch - self.mean.value) / self.std.value
        if image_sizes is not None:
            outside = torch.arange(batch.shape[2] + batch.shape[3], device=self.device) >= image_sizes[:, :, None]
            pixels.masked_fill_(outside[:, :1, : batch.shape[2], None] | outside[:, 1:, None, : batch.shape[3]], 0)
        layout = self.layout or preferred_layout(self.device, convolution_dtype(self.device, self.dtype))
        return self.fit_pixels(pixels).to(self.dtype, memory_format=layout).contiguous(memory_format=layout)

    def optimize(self, dtype: torch.dtype | None = None, *, tune: bool = True) -> OptimizedDetector:
        """Returns a faster, inference-only snapshot of this model on its device. This model is left as it is.

        Args:
            dtype: The snapshot's floating-point dtype. By default the model's.
            tune: On a GPU, times the model's possible configurations the first time that it meets a new size of batch,
                and caches the fastest on disk. cuDNN times its algorithms too. Timings vary, so the last bits of the
                results may then differ from one process to the next.
        """
        return OptimizedDetector(self, dtype, tune)

    def with_options(self, *, class_names: Sequence[str] | None = None, **options: Any) -> "Detector":
        """A new model with other classes or options, and this one's weights.

        Only the predictors may change shape. They keep their box rows and the rows of classes that keep their name.

        Args:
            class_names: The name of each class, in label order from 0. They imply `num_classes`.
            **options: Fields of its configuration.
        """
        if class_names is not None:
            options.setdefault("num_classes", len(class_names))
        model = type(self)(self.name, self.config.updated(options)).to(self.device, self.dtype)
        if class_names is None and model.config.num_classes == self.config.num_classes:
            class_names = self.class_names
        if class_names is not None:
            model.class_names = class_names
        transfer_weights(self, model, self.class_names, model.class_names, keeps_classes=class_names is not None)
        return model.train(self.training)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that `predict` resizes an image of `height` and `width` to."""
        return self.config.input_size(height, width)

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The `(height, width)` that `predict` pads a resized image of `height` and `width` to."""
        return self.config.padded_size(height, width)

    def fit_priors(self, box_sizes: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        """Returns the options that fit the priors (anchors) to a data set. The base class returns none.

        Args:
            box_sizes: `[N, 2]`: each box's `(width, height)`, measured after resizing.
            labels: `[N]` integers. With them every class weighs the same, as it does in mAP.
        """
        return {}

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        """The maps that the heads read, finest first, from the backbone's `maps`. Each is `[B, C, h, w]`."""
        return maps

    def fit_pixels(self, pixels: Tensor) -> Tensor:
        """Brings standardised `pixels`, `[B, 3, H, W]`, to a size that the network accepts."""
        return pixels

    def candidates(self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor) -> Candidates:
        """What the heads predict. A family must define it.

        Args:
            levels: From `pyramid`.
            size: The batch's `(height, width)`, before `fit_pixels`. The priors are in these pixels.
            image_sizes: `[B, 2]` int64: each image's `(height, width)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define candidates")

    def losses(
        self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor, targets: Targets, normalizer: Normalizer
    ) -> dict[str, Tensor]:
        """The scalar terms of `loss`, by name. A family must define it.

        Args:
            levels: As for `candidates`.
            size: As for `candidates`.
            image_sizes: As for `candidates`.
            targets: Padded, checked and on the model's device.
            normalizer: Turns the count of samples behind a sum into its divisor.
        """
        raise NotImplementedError(f"{type(self).__name__} must define losses")

    def _has_stock_forward(self) -> bool:
        """Whether `_detect_normalized` can run in place of a call without bypassing an override or a hook."""
        steps = ("forward", "network", "levels", "normalize")
        stock = all(getattr(getattr(self, name), "__func__", None) is getattr(Detector, name) for name in steps)
        return stock and not may_have_hooks(self)

    def _detect_normalized(self, pixels: Tensor, image_sizes: Tensor) -> Detections:
        """`forward` for `pixels` that are normalised, and in the model's dtype and layout already."""
        fitted = self.fit_pixels(pixels).contiguous(memory_format=self.layout or torch.contiguous_format)
        return self._detect_in(self.pyramid(self.backbone([fitted])), pixels, image_sizes)

    def _detect_in(self, levels: list[Tensor], batch: Tensor, image_sizes: Tensor | None) -> Detections:
        return self.postprocess(self._candidates_in(levels, batch, image_sizes))

    def _candidates_in(self, levels: list[Tensor], batch: Tensor, image_sizes: Tensor | None) -> Candidates:
        size = batch.shape[2], batch.shape[3]
        return self.candidates(levels, size, self._sizes(image_sizes, batch.shape[0], size))

    def _sizes(self, image_sizes: Tensor | None, images: int, size: tuple[int, int]) -> Tensor:
        # Filled on the device: a copy from the host cannot be captured in a CUDA graph.
        whole = torch.full((images, 2), size[0], device=self.device)
        if size[1] != size[0]:
            whole[:, 1].fill_(size[1])
        return whole if image_sizes is None else torch.minimum(image_sizes.long(), whole)


def _place_constants(model: Detector, incompatible_keys: object) -> None:
    """`load_state_dict(assign=True)` moves the weights to the checkpoint's device, but no constant."""
    device = next(model.parameters()).device
    for layer in model.modules():
        if isinstance(layer, Constant) and layer.value.device != device:
            layer.place(device)

"""From photographs on the device to a network's input."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fastdet import ops
from harness.case import COMPILED, Case, Setting, Work, compiled, size_in_bytes
from harness.checks import check_close
from harness.inputs import generated_image
from harness.results import OURS

Size = tuple[int, int]
PHOTOGRAPHS = ((480, 640), (427, 640), (375, 500), (428, 640))  # COCO's commonest sizes
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def preparation(setting: Setting, sizes: Sequence[Size], padded: Size) -> Work:
    kinds = [index % len(PHOTOGRAPHS) for index in range(setting.scaled(8))]
    images, wanted = [generated_image(*PHOTOGRAPHS[k]).to(setting.device) for k in kinds], [sizes[k] for k in kinds]
    mean, std = (torch.tensor(values, device=setting.device)[:, None, None] for values in (MEAN, STD))
    scale, shift, layout = 1 / (255 * std), -mean / std, torch.channels_last

    def plain(images: Sequence[Tensor], as_bytes: bool) -> Tensor:
        """Only a CPU resizes bytes, and enlarging needs no antialiasing."""
        shape = len(images), 3, *padded
        batch = torch.empty(shape, dtype=setting.dtype, device=setting.device, memory_format=layout).zero_()
        for index, (image, (height, width)) in enumerate(zip(images, wanted, strict=True)):
            if as_bytes:
                pixels = resize(image, [height, width])
            else:
                shrinks = height < image.shape[1] or width < image.shape[2]
                pixels = F.interpolate(image[None].float(), (height, width), mode="bilinear", antialias=shrinks)[0]
            batch[index, :, :height, :width] = torch.addcmul(shift, pixels, scale)
        return batch

    ours = partial(ops.prepare_images, images, wanted, padded, mean=MEAN, std=STD, dtype=setting.dtype)
    check = partial(check_close, tolerance=0.02)  # a resize of bytes rounds twice
    moved = size_in_bytes(*images) + len(images) * 3 * padded[0] * padded[1] * setting.dtype.itemsize
    work = Work(setting, f"{len(images)} images of about 640×480 to {padded[1]}×{padded[0]}", check, moved)
    work.add(OURS, partial(ours, memory_format=layout))
    work.add("torchvision", partial(plain, images, as_bytes=True))
    work.add("eager", partial(plain, images, as_bytes=False))
    work.add(COMPILED, partial(compiled(plain), images, as_bytes=False))
    return work


for_ssd = partial(preparation, sizes=[(300, 300)] * 4, padded=(300, 300))
for_cascade = partial(preparation, sizes=[(800, 1067), (800, 1199), (800, 1067), (800, 1196)], padded=(800, 1216))

CASES = [
    Case("prepare_images", "Preparing images, shrinking", for_ssd),
    Case("prepare_images_large", "Preparing images, enlarging", for_cascade),
]

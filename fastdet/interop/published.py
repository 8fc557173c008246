"""Short names for the COCO checkpoints that torchvision and MMDetection publish."""

import http.client
from dataclasses import dataclass
from pathlib import Path

import torch

from fastdet.errors import FastdetError


@dataclass(frozen=True)
class Published:
    url: str
    sha256_prefix: str | None = None


_OPENMMLAB = "https://download.openmmlab.com/mmdetection/v2.0"

# OpenMMLab's file names end in a hash too, but its own downloader stopped checking them, as some do not match.
PUBLISHED = {
    "ssd300-coco": Published("https://download.pytorch.org/models/ssd300_vgg16_coco-b556d3b4.pth", "b556d3b4"),
    "cascade-rcnn-r50-coco": Published(
        f"{_OPENMMLAB}/cascade_rcnn/cascade_rcnn_r50_fpn_1x_coco/cascade_rcnn_r50_fpn_1x_coco_20200316-3dc56deb.pth"
    ),
    "hr-cascade-rcnn-w18-coco": Published(
        f"{_OPENMMLAB}/hrnet/cascade_rcnn_hrnetv2p_w18_20e_coco/"
        "cascade_rcnn_hrnetv2p_w18_20e_coco_20200210-434be9d7.pth"
    ),
    "hr-cascade-rcnn-w32-coco": Published(
        f"{_OPENMMLAB}/hrnet/cascade_rcnn_hrnetv2p_w32_20e_coco/"
        "cascade_rcnn_hrnetv2p_w32_20e_coco_20200208-928455a4.pth"
    ),
    "hr-cascade-rcnn-w40-coco": Published(
        f"{_OPENMMLAB}/hrnet/cascade_rcnn_hrnetv2p_w40_20e_coco/"
        "cascade_rcnn_hrnetv2p_w40_20e_coco_20200512_161112-75e47b04.pth"
    ),
}


def download(name: str) -> Path:
    """The file of a `name` in `PUBLISHED`. It is fetched once, into the cache that torchvision and MMDetection use."""
    if name not in PUBLISHED:
        raise FastdetError(f"no published checkpoint is named {name!r}; choose from {', '.join(PUBLISHED)}")
    published = PUBLISHED[name]
    path = Path(torch.hub.get_dir(), "checkpoints", published.url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(published.url, str(path), published.sha256_prefix)
        except (OSError, RuntimeError, http.client.HTTPException) as error:  # RuntimeError: the hash differs
            raise FastdetError(
                f"could not download {name} from {published.url}: {error}. Try again, or put that file at {path}"
            ) from error
    return path

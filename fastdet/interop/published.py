"""Short names for the COCO checkpoints that torchvision and MMDetection publish."""

import hashlib
import http.client
from dataclasses import dataclass
from pathlib import Path

import torch

from fastdet.errors import FastdetError


@dataclass(frozen=True)
class Published:
    url: str

    @property
    def sha256_prefix(self) -> str:
        """Both publishers end a file's name with the start of its SHA-256."""
        return self.url.removesuffix(".pth").rpartition("-")[2]


_OPENMMLAB = "https://download.openmmlab.com/mmdetection/v2.0"

PUBLISHED = {
    "ssd300-coco": Published("https://download.pytorch.org/models/ssd300_vgg16_coco-b556d3b4.pth"),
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
            torch.hub.download_url_to_file(published.url, str(path))
        except (OSError, http.client.HTTPException) as error:
            raise FastdetError(
                f"could not download {name} from {published.url}: {error}. Try again, or put that file at {path}"
            ) from error
    if not hashlib.sha256(path.read_bytes()).hexdigest().startswith(published.sha256_prefix):
        aside = path.replace(path.with_name(f"unverified-{path.name}"))  # or it would block the name for good
        raise FastdetError(
            f"the download of {name} does not have the hash in its name, so it was cut short, damaged or changed: try "
            f"again. It is now {aside}, which loads by that path if you trust it"
        )
    return path

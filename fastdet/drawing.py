"""Detections drawn on their image."""

from collections.abc import Mapping, Sequence

from matplotlib.colors import TABLEAU_COLORS
from torch import Tensor
from torchvision.utils import draw_bounding_boxes

from fastdet.data.fonts import drawable

_COLOURS = list(TABLEAU_COLORS.values())


def draw_detections(
    image: Tensor, found: Mapping[str, Tensor], class_names: Sequence[str], threshold: float = 0.5
) -> Tensor:
    """A uint8 `[3, H, W]` image with the boxes of one `predict` result that score at least `threshold`."""
    shown = (found["scores"] >= threshold).nonzero()[:, 0].flip(0)  # the best are drawn last, on top
    if len(shown) == 0:
        return image
    boxes, scores, labels = (found[name][shown].cpu() for name in ("boxes", "scores", "labels"))
    pairs = zip(labels.tolist(), scores.tolist(), strict=True)
    texts = [f"{drawable(class_names[label])[0]} {score:.2f}" for label, score in pairs]
    _, font = drawable("".join(sorted(set("".join(texts)))))
    side = max(image.shape[1:])
    return draw_bounding_boxes(
        image.cpu(),
        boxes,
        texts,
        [_COLOURS[label % len(_COLOURS)] for label in labels.tolist()],
        width=max(2, side // 400),
        font=font,
        font_size=max(10, side // 55),
        label_colors="white",
        fill_labels=True,
    )

"""torchvision: its ops, its detectors' matching and losses, and on a CPU their convolutions."""

from fastdet.patching.torchvision import convolutions, one_stage, overlaps, pooling, suppression, two_stage

CHANGES = [
    *suppression.ROUTES,
    *pooling.ROUTES,
    *overlaps.ROUTES,
    *convolutions.ROUTES,
    *one_stage.ROUTES,
    *two_stage.ROUTES,
]

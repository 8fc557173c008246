"""torchvision: its ops, and on a CPU its detectors' convolutions."""

from fastdet.patching.torchvision import convolutions, overlaps, pooling, suppression

CHANGES = [*suppression.ROUTES, *pooling.ROUTES, *overlaps.ROUTES, *convolutions.ROUTES]

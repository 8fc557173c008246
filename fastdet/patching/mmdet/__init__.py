"""MMDetection, with compiled mmcv or without it."""

from fastdet.patching.mmdet import (
    assigners,
    checkpoints,
    convolutions,
    functions,
    imports,
    models,
    rotated,
    suppression,
)

CHANGES = [
    *checkpoints.REPAIRS,
    *imports.CHANGES,
    *suppression.MMCV_ROUTES,
    *functions.ROUTES,
    *rotated.ROUTES,
    *convolutions.ROUTES,
    *suppression.MMDET_ROUTES,
    *models.CHANGES,
    *assigners.ROUTES,
]

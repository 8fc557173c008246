"""MMDetection, with compiled mmcv or without it."""

from fastdet.patching.mmdet import assigners, checkpoints, convolutions, functions, imports, models, suppression

CHANGES = [
    *checkpoints.REPAIRS,
    *imports.CHANGES,
    *suppression.MMCV_ROUTES,
    *functions.ROUTES,
    *convolutions.ROUTES,
    *suppression.MMDET_ROUTES,
    *models.CHANGES,
    *assigners.ROUTES,
]

"""MMDetection, with compiled mmcv or without it."""

from fastdet.patching.mmdet import checkpoints, imports, mmcv_ops, models

# A `version` module is the moment at which its package is still importing, and can be helped to finish.
PARTS = {
    "mmengine.logging": checkpoints.changes,
    "mmengine.runner.checkpoint": checkpoints.restrict_downloads,
    "mmengine.utils": imports.find_packages,
    "mmcv.version": imports.provide_extension,
    "mmcv.ops": mmcv_ops.changes,
    "mmdet.version": imports.accept_mmcv,
    "mmdet.models": models.changes,
}

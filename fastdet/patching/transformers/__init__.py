"""transformers: the attention of Deformable DETR, RT-DETR and their kin, and their matchers' costs."""

from fastdet.patching.transformers import attention, hub_kernels, matching

CHANGES = [*matching.ROUTES, *attention.ROUTES, *hub_kernels.CHANGES]

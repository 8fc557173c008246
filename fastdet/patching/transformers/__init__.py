"""transformers: the attention of Deformable DETR, RT-DETR and their kin, and their matchers and losses."""

from fastdet.patching.transformers import attention, hub_kernels, losses, matching

CHANGES = [*matching.ROUTES, *losses.ROUTES, *attention.ROUTES, *hub_kernels.CHANGES]

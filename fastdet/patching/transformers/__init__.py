"""transformers: the attention of Deformable DETR, RT-DETR and their kin, and their matchers and losses."""

from fastdet.patching.transformers import attention, hub_kernels, losses, mask_matching, matching

CHANGES = [*matching.ROUTES, *mask_matching.ROUTES, *losses.ROUTES, *attention.ROUTES, *hub_kernels.CHANGES]

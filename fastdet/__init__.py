"""Fast kernels for object detection, and detectors built on them."""

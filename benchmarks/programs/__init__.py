"""The CUDA programs of kernels.py, and what builds and runs them. Nothing here imports torch."""


class BenchmarkError(Exception):
    """Something that the user can mend."""

"""The CUDA programs of the suite `kernels`, and what builds and runs them."""

from fastdet.errors import FastdetError


class BenchmarkError(FastdetError):
    """Something that the user can mend."""

"""setuptools' build backend, which also asks for torch and nvcc where this machine lacks them."""

from setuptools.build_meta import *  # noqa: F403

from tools import cuda_plan, toolchain


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    toolchain.require_host_tools()
    return cuda_plan.requirements() + ([] if toolchain.find_torch() else ["torch>=2.10"])


get_requires_for_build_editable = get_requires_for_build_wheel

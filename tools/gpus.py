"""The GPUs to compile for: those that `TORCH_CUDA_ARCH_LIST` names, or this machine's."""

import os
import re
import shutil
from dataclasses import dataclass, field

from tools.toolchain import run

WSL_DRIVER = "/usr/lib/wsl/lib"  # on the PATH of a WSL terminal, but not under ssh or sudo
# As torch spells them.
NAMES = {
    "Maxwell": [50, 52],
    "Maxwell+Tegra": [53],
    "Pascal": [60, 61],
    "Volta": [70],
    "Volta+Tegra": [72],
    "Turing": [75],
    "Ampere": [80, 86],
    "Ampere+Tegra": [87],
    "Ada": [89],
    "Hopper": [90],
    "Blackwell": [100, 103, 120, 121],
    "Blackwell+Tegra": [110],
    "Rubin": [107],
}


@dataclass(frozen=True)
class Driver:
    capabilities: list[int] = field(default_factory=list)  # the compute capability of each GPU: 61 for 6.1
    cuda: int | None = None  # the newest major version that it runs. Any minor version of that runs too
    error: str | None = None  # of an nvidia-smi that is installed and fails


def find_driver() -> Driver:
    smi = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_DRIVER)
    if smi is None:
        return Driver()
    cuda = re.search(r"CUDA (?:UMD )?Version *: *(\d+)", run(smi).stdout)
    query = run(smi, "--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", query.stdout, re.MULTILINE)]
    error = f"nvidia-smi fails: {' '.join(query.stdout.split())}" if query.returncode and not capabilities else None
    return Driver(capabilities, int(cuda[1]) if cuda else None, error)


def listed_architectures(driver: Driver) -> list[int]:
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").replace(",", " ").split()
    return [architecture for entry in entries for architecture in _architectures(entry, driver)]


def _architectures(entry: str, driver: Driver) -> list[int]:
    name = entry.removesuffix("+PTX")
    if number := re.fullmatch(r"(\d+)\.(\d)[af]?", name):
        return [int(number[1] + number[2])]
    if name in NAMES:
        return NAMES[name]
    if name == "native" and driver.capabilities:
        return driver.capabilities
    cause = ", but nvidia-smi shows no GPU" if name == "native" else ""
    raise SystemExit(
        f"TORCH_CUDA_ARCH_LIST has {entry!r}{cause}. Give compute capabilities, such as '6.1;9.0', or some of "
        f"{', '.join(NAMES)}."
    )

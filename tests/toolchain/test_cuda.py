import subprocess

import pytest

from tests.toolchain import cuda

SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) spill(volatile float* data) {
  float held[80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) data[i] = held[79 - i];
}
"""


@pytest.mark.compiles
@pytest.mark.parametrize("architecture", [61, 75, 90])
def test_kernels_compile_without_spills(architecture):
    files = cuda.compiled(architecture)
    assert all(f"sm_{architecture}".encode() in file.read_bytes() for file in files)
    stacks = cuda.stack_bytes(files)
    assert len(stacks) > 100
    assert {name: size for name, size in stacks.items() if size} == {}


@pytest.mark.compiles
@pytest.mark.parametrize("architecture", [61, 90])
def test_a_spill_is_seen(tmp_path, architecture):
    (tmp_path / "spill.cu").write_text(SPILLING_KERNEL)
    subprocess.run([*cuda.objects(architecture)[0].command, "-c", "spill.cu"], cwd=tmp_path, check=True)
    (size,) = cuda.stack_bytes([tmp_path / "spill.o"]).values()
    assert size > 0

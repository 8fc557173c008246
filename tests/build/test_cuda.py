import subprocess

import pytest

from tests.build import cuda

SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) spill(volatile float* data) {
  float held[80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) data[i] = held[79 - i];
}
"""


@pytest.mark.parametrize("architecture", [61, 75, 90])
def test_kernels_compile_without_spills(architecture):
    files = cuda.compiled(architecture)
    assert len(files) > 1 and all(f"sm_{architecture}".encode() in file.read_bytes() for file in files)


def test_a_spill_fails_the_compile(tmp_path):
    (tmp_path / "spill.cu").write_text(SPILLING_KERNEL)
    command = [*cuda.objects(90)[0].command, "-c", "spill.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0 and "spilled" in result.stderr

import os

import pytest

from tools import toolchain


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A toolkit like CUDA 13's, and the cards that nvidia-smi reports."""

    def make(*cards):
        for name, lines in {"nvcc": ["sm_75", "sm_80", "sm_86", "sm_90"], "nvidia-smi": cards}.items():
            (tmp_path / name).write_text("#!/bin/sh\n" + "".join(f"echo {line}\n" for line in lines))
            (tmp_path / name).chmod(0o755)
        return str(tmp_path / "nvcc")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return make


@pytest.mark.parametrize(
    ("cards", "expected"), [((), [75, 80, 90]), (("8.6", "9.0", "8.6"), [86, 90]), (("12.0",), [90])]
)
def test_architectures_follow_the_cards(machine, cards, expected):
    assert toolchain.choose_architectures(machine(*cards)) == expected


def test_the_arch_list_overrides_the_cards(machine, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0 9.0a+PTX")
    assert toolchain.choose_architectures(machine("8.6")) == [75, 80, 90]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SystemExit, match="'Ampere'"):
        toolchain.choose_architectures(machine())


def test_pascal_with_a_newer_nvcc_gets_advice(machine):
    with pytest.raises(SystemExit, match="CUDA 12"):
        toolchain.choose_architectures(machine("6.1"))


def test_cuda_home_must_hold_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="no bin/nvcc"):
        toolchain.find_nvcc()

import pytest

from tools import extensions, toolchain


def nvcc_commands():
    module = extensions.cuda_module(toolchain.find_torch(), "nvcc", [90])
    return [module.objects[0].command, module.linker]


@pytest.mark.parametrize(
    ("cxx", "options"), [("g++-12", []), ("ccache g++-12 -m64 -Wl,-z,now", ["-m64", r"-Wl\,-z\,now"])]
)
def test_cxx_reaches_nvcc(machine, monkeypatch, cxx, options):
    compiler = machine.program("bin/g++-12")
    monkeypatch.setenv("CXX", cxx)
    for command in nvcc_commands():
        assert {f"-ccbin={compiler}", *(f"-Xcompiler={option}" for option in options)} <= set(command)


@pytest.mark.parametrize("variables", [{}, {"CXX": "g++-15", "NVCC_CCBIN": "g++-12"}])
def test_nvcc_otherwise_keeps_its_own_host_compiler(machine, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not any("ccbin" in word for command in nvcc_commands() for word in command)


def test_a_real_nvcc_is_tried_with_cxx(tmp_path, monkeypatch):
    nvcc = toolchain.find_nvcc() or pytest.skip("there is no nvcc")
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    assert toolchain.nvcc_version(nvcc) >= 12 and toolchain.compile_error(nvcc) is None
    monkeypatch.setenv("CXX", "g++ -U__GNUC__ -D__GNUC__=99")
    assert "unsupported GNU version" in toolchain.compile_error(nvcc)


def test_a_missing_compiler_is_named(machine, monkeypatch):
    toolchain.require_host_tools()
    monkeypatch.setenv("CXX", "g++-12")
    with pytest.raises(SystemExit, match=r"there is no g\+\+-12"):
        toolchain.require_host_tools()


def test_cuda_home_must_hold_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="no bin/nvcc"):
        toolchain.find_nvcc()


def test_the_linker_finds_the_runtime_beside_pypis_nvcc(machine):
    nvcc = machine.nvcc("13.0", "isolated/nvidia/cu13")
    machine.program("isolated/nvidia/cu13/lib/libcudart_static.a")
    linker = extensions.cuda_module(toolchain.find_torch(), nvcc, [90]).linker
    assert f"-L{machine.root}/isolated/nvidia/cu13/lib" in linker

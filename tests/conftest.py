import contextlib
import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import builds
from tests.emulator import Emulator
from tests.stand_in_gpu import StandInGpu

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("long", max_examples=1000, **_common)
settings.load_profile("quick")

MULTIPROCESSORS = (1, 20, 132)  # besides the emulator's usual 4: the fewest, a GTX 1080's and an H100's


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="run only the tests that take a back end, on these: cpu, emulated, cuda, cpu-portable, cpu-avx2, "
        "cpu-wide, cpu-sanitized, emulated-sanitized (comma-separated)",
    )


def pytest_configure(config):
    """Shares the cores among xdist's workers and the processes that their tests start."""
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(1, len(os.sched_getaffinity(0)) // int(workers))
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(threads))))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--backends")
        default = ["cpu", "emulated", *(["cuda"] if torch.cuda.is_available() else [])]
        names = chosen.split(",") if chosen else default
        if "emulated" in names and metafunc.definition.get_closest_marker("multiprocessors"):
            names += [f"emulated@{count}" for count in MULTIPROCESSORS]
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backends"):
        config.hook.pytest_deselected(items=[item for item in items if "backend" not in item.fixturenames])
        items[:] = [item for item in items if "backend" in item.fixturenames]


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the modules and tests again


@dataclass(frozen=True)
class Backend:
    name: str  # cpu, emulated or cuda
    device: torch.device


@pytest.fixture
def backend(request):
    """Where the ops run. Emulated kernels take CPU tensors."""
    build, _, multiprocessors = request.param.partition("@")
    with contextlib.ExitStack() as stack:
        if build not in ("cpu", "cuda"):
            stack.enter_context(builds.using(builds.kernels(build)))
        if multiprocessors:
            stack.enter_context(Emulator(builds.kernels(build)).multiprocessors(int(multiprocessors)))
        yield Backend(build.split("-")[0], torch.device("cuda" if build == "cuda" else "cpu"))


@pytest.fixture
def emulated():
    """`with emulated() as emulator:` runs the ops inside it on the CUDA emulator."""

    @contextlib.contextmanager
    def scope():
        with builds.using(module := builds.kernels("emulated")):
            yield Emulator(module)

    return scope


@pytest.fixture
def emulator(emulated):
    """Runs the whole test's ops on the CUDA emulator, and counts their launches."""
    with emulated() as counts:
        yield counts


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory, request):
    """No test meets the tunings of the user or of another test."""
    monkeypatch.setenv("FASTDET_CACHE", str(tmp_path_factory.getbasetemp() / f"cache-{id(request.node)}"))


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("FASTDET_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FASTDET_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """Puts a stand-in behind torch.cuda's streams, events and graphs, for functions of CPU tensors."""
    return StandInGpu(monkeypatch)

import atexit
import contextlib
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

# First, because libraries find their caches when they are imported. Every process of a test inherits these.
_HOME = tempfile.mkdtemp(prefix="distloss-home-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
# The build of the CPU kernel is named by its sources and its compiler, so one that exists saves each worker making it.
_BUILDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nemo_distloss").glob("kernels-*.so")
os.makedirs(f"{_HOME}/.cache/nemo_distloss")
for _build in _BUILDS:
    shutil.copy(_build, f"{_HOME}/.cache/nemo_distloss")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a thread that spins would take a core from the other worker
_OWN_CACHES = "HF_HOME HF_HUB_CACHE NEMO_HOME NEMORUN_HOME TRITON_CACHE_DIR TRITON_HOME TORCH_HOME XDG_CONFIG_HOME"
for _name in _OWN_CACHES.split():
    os.environ.pop(_name, None)
os.environ.update(HOME=_HOME, XDG_CACHE_HOME=f"{_HOME}/.cache")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("tests.parity", "tests.recipes.harness")

os.environ.update(GLOO_SOCKET_IFNAME="lo", WANDB_MODE="disabled")
torch.set_float32_matmul_precision("highest")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def _new_ranks(*modules, **environment):
    from tests.ranks import Ranks  # only now, because it needs psutil and make gpu does not

    return Ranks(*modules, **environment)


@pytest.fixture(scope="session")
def ranks():
    """Ranks that hold torch alone."""
    pool = _new_ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def megatron_ranks():
    """Ranks for Megatron and NeMo. They switch on the CPU mode, which must not leak into the other tests."""
    has_nemo = importlib.util.find_spec("nemo") is not None
    pool = _new_ranks(
        "nemo_distloss.recipes.factories" if has_nemo else "nemo_distloss.megatron", CUDA_VISIBLE_DEVICES=""
    )
    yield pool
    pool.close()


@pytest.fixture(scope="session", autouse=True)
def _outside_the_checkout(tmp_path_factory):
    """For the fixtures that outlive a test."""
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory):
    """A run in the user's ``runs/`` would change what a config means."""
    with contextlib.chdir(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp())):  # it stays, as the ranks do
        yield


@pytest.fixture
def released_inputs():
    """The stored runs of format 1 name their data and their source by these relative paths."""
    fixtures = Path(__file__).with_name("fixtures")
    shutil.copytree(fixtures / "source", "tests/fixtures/source")
    for path in filter(Path.is_file, fixtures.iterdir()):
        shutil.copy(path, "tests/fixtures")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Of a test's cases on Megatron's ranks, only the first is quick."""
    seen = set()
    for item in items:
        if "megatron_ranks" in item.fixturenames and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("real_kernels") and "NULL_DRIVER" in os.environ:
        item.add_marker(pytest.mark.xfail(raises=AssertionError, reason="it runs to its end, but without values"))

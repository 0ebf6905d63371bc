import os

import pytest
import torch

pytest.register_assert_rewrite("tests.parity", "tests.recipes.harness")

from tests.ranks import Ranks  # noqa: E402

os.environ.update(GLOO_SOCKET_IFNAME="lo", WANDB_MODE="disabled")
torch.set_float32_matmul_precision("highest")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def ranks():
    """Ranks that hold torch alone."""
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def megatron_ranks():
    """Ranks for Megatron and NeMo. They switch on the CPU mode, which must not leak into the other tests."""
    pool = Ranks(CUDA_VISIBLE_DEVICES="")
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

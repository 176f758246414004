"""With --cuda, only the tests that take a device run, and they get a GPU. Without it they get the
CPU, and those that take `gpu` are left out."""

import pytest
import torch
import torch.distributed as dist
from team import Team

# The tests use the names of PyTorch 2.13.
if not hasattr(dist, "all_gather_single"):
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test with CUDA tensors")


def pytest_collection_modifyitems(config, items):
    if not hasattr(dist, "_reconfigure"):
        items[:] = [item for item in items if item.path.name != "test_reconfigure.py"]
    if config.pluginmanager.has_plugin("stand_in"):
        items[:] = [item for item in items if not item.name.endswith("_on_a_real_gpu")]
    if config.getoption("cuda"):
        items[:] = [item for item in items if "device_type" in item.fixturenames]
    else:
        items[:] = [item for item in items if "gpu" not in item.fixturenames]


@pytest.fixture(scope="session")
def device_type(request):
    """This alone does not start CUDA, so the test may fork."""
    return "cuda" if request.config.getoption("cuda") else "cpu"


@pytest.fixture(scope="session")
def device(device_type):
    """All ranks share the last GPU. If there are several, a new thread starts on another."""
    if device_type == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(last := torch.cuda.device_count() - 1)
    return torch.device("cuda", last)


@pytest.fixture
def default_device(device):
    with device:
        yield device


@pytest.fixture
def gpu(default_device):
    return default_device


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)

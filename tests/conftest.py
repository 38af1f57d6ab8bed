import pytest
import torch

import stub_cuda
from deep_ep_conformance import RankPool
from deep_ep_fast.cli import mps
from support import SHARED_GROUP, variables


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def dumps_stay_out_of_the_users_folder(tmp_path_factory):
    with variables(dump_dir=tmp_path_factory.mktemp("dumps")):
        yield


@pytest.fixture(scope="session")
def shared_gpu():
    with mps.private_daemon():
        yield


@pytest.fixture(scope="session")
def cpu_ranks():
    with RankPool(8, environment={"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


@pytest.fixture(scope="session")
def world_pool():
    """Its four CPU ranks are the whole world, as `init_device_mesh` and transformers assume."""
    with RankPool(4, environment={"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks(shared_gpu):
    with RankPool(8, "cuda") as pool:
        yield pool


@pytest.fixture(scope="session")
def stub_driver(tmp_path_factory):
    """The variables that a pool on the stub driver needs."""
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded, and the GPU tests cover this")
    return stub_cuda.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def stub_ranks(stub_driver):
    with RankPool(4, environment=stub_driver) as pool:
        yield pool


@pytest.fixture
def cpu_pool(cpu_ranks):
    yield cpu_ranks
    cpu_ranks.dissolve_groups(keep=SHARED_GROUP)


@pytest.fixture
def gpu_pool(gpu_ranks):
    yield gpu_ranks
    gpu_ranks.dissolve_groups(keep=SHARED_GROUP)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def pool(request):
    """Runs a test on the reference, and again on the fast path."""
    return request.getfixturevalue(f"{request.param}_pool")


@pytest.fixture(
    params=[
        "cpu_pool",
        pytest.param("stub_ranks", marks=pytest.mark.busy),
        pytest.param("gpu_pool", marks=pytest.mark.gpu),
    ]
)
def any_pool(request):
    """As `pool`, and on the stub driver too. The test must build its buffers with `new`."""
    return request.getfixturevalue(request.param)

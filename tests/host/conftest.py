import pytest
import torch

import stub_cuda
from deep_ep_conformance import RankPool


@pytest.fixture(scope="package")
def stub_ranks(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded, and the GPU tests cover this")
    with RankPool(4, environment=stub_cuda.build(tmp_path_factory.mktemp("driver"))) as pool:
        yield pool

"""What the tests of training frameworks share. Each takes the version that is installed."""

import importlib.util
import sys
import typing
import warnings
from pathlib import Path

import pytest
import torch
import typing_extensions

import cuda_on_cpu
import deep_ep_fast as ep
from deep_ep_conformance import RankPool

VOCABULARY = 64
# By flex dispatcher: the global of `fused_a2a` that holds its buffer.
MEGATRON_BUFFERS = {
    "deepep": "_buffer",
    "deepepv2": "_elastic_buffer",
    "hybridep": "_hybrid_ep_buffer",
}


def source_of(package, path):
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    return Path(next(iter(spec.submodule_search_locations)), path).read_text()


def fresh_ranks(request, backend="gloo"):
    """For a fixture whose parameter is the device. Frameworks keep their buffers in globals."""
    # Compiling their small helpers would take most of the time.
    environment = {"TORCHDYNAMO_DISABLE": "1"}
    if request.param == "cpu":
        return RankPool(2, environment=environment | {"CUDA_VISIBLE_DEVICES": ""})
    request.getfixturevalue("shared_gpu")
    return RankPool(2, "cuda", backend=backend, environment=environment)


def megatron_source():
    """That of its dispatchers, which tells what this version has."""
    source = source_of("megatron", "core/transformer/moe/token_dispatcher.py")
    if '"deepepv2"' in source:
        pytest.importorskip("triton", reason="this version of megatron-core imports it")
    return source


def import_megatron(rank):
    ep.install_alias()
    if sys.version_info < (3, 12):  # This is all that megatron-core 0.21 needs of it.
        typing.override, warnings.warn = typing_extensions.override, lambda *_, **__: None
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 forgets it without TE.
    if rank.device.type == "cpu":
        cuda_on_cpu.install()


def texts(rank, num_rows, length):
    """Batches in which each token is the last plus 3, which a model learns in a few steps."""
    random = torch.Generator().manual_seed(rank.index)
    while True:
        firsts = torch.randint(VOCABULARY, (num_rows, 1), generator=random)
        yield ((firsts + 3 * torch.arange(length + 1)) % VOCABULARY).to(rank.device)

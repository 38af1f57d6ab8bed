"""The specification's examples run, and it stays independent of the backends.

tests/api/test_conformance.py compares it with the reference on generated cases. Those have no
masks and no invalid ids, so the two are compared here.
"""

import ast
import doctest
import importlib.util
from pathlib import Path

import pytest
import torch

import deep_ep_reference
from deep_ep_reference import spec
from support import new_buffer, on_ranks

ROOT = Path(__file__).parents[2]
SPEC = "deep_ep_reference.spec"


def modules_and_imports(folder):
    """Each module under `folder` with the absolute names that it imports."""
    for path in folder.glob("**/*.py"):
        parts = path.relative_to(folder.parent).with_suffix("").parts
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                written = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(written, ".".join(parts[:-1]))
                names |= {f"{source}.{alias.name}" for alias in node.names}
        yield ".".join(parts), names


@pytest.mark.parametrize(
    "module", [spec, *(getattr(spec, name) for name in spec.__all__)], ids=lambda m: m.__name__
)
def test_the_worked_examples_hold(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0 and failed == 0


def test_the_specification_and_the_backends_share_no_code():
    folders = Path(deep_ep_reference.__file__).parent, ROOT / "deep_ep_fast"
    imports = {
        (module, name)
        for folder in folders
        for module, names in modules_and_imports(folder)
        for name in names
        if name.startswith("deep_ep")
    }
    assert (f"{SPEC}.elastic", f"{SPEC}.rows.copy_rows") in imports
    assert not [pair for pair in imports if pair[0].startswith(SPEC) != pair[1].startswith(SPEC)]


def test_the_cast_rounds_every_bfloat16_in_range_as_torch_does():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    values = values[values.abs() <= 448]
    x = torch.stack([values, torch.full_like(values, 448)], 1)  # With 448 the scale is 1.
    data, _ = spec.fp8.cast(x)
    assert torch.equal(data.view(torch.uint8), x.to(torch.float8_e4m3fn).view(torch.uint8))


@on_ranks(2)
def test_the_layout_takes_an_id_out_of_range_for_an_empty_slot(cpu):
    ids = torch.tensor([[4, 0], [-2, 3], [99, -1]])
    wanted = spec.throughput.layout(ids, 4, 2)
    assert wanted.num_tokens_per_expert.tolist() == [1, 0, 0, 1]
    torch.testing.assert_close(new_buffer(cpu).get_dispatch_layout(ids, 4)[:4], wanted)


@pytest.mark.parametrize("masked_at_dispatch", [(), (1,)], ids=["after dispatch", "before"])
@on_ranks(3)
def test_the_reference_leaves_out_a_masked_rank_as_specified(cpu, masked_at_dispatch):
    tokens, hidden, num_experts, random = 8, 16, 6, torch.Generator().manual_seed(0)
    x = list(torch.randn(3, tokens, hidden, generator=random))
    ids = list(torch.randint(-1, num_experts, (3, tokens, 3), generator=random))
    weights = list(torch.randn(3, tokens, 3, generator=random))
    outputs = list(torch.randn(3, 2, 3 * tokens, hidden, generator=random))
    buffer, rank = new_buffer(cpu), cpu.index

    if rank in masked_at_dispatch:
        return
    buffer.low_latency_update_mask_buffer(1, bool(masked_at_dispatch))
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        x[rank], ids[rank], tokens, num_experts, use_fp8=False
    )
    wanted = spec.low_latency.dispatch(
        x, ids, tokens, num_experts, use_fp8=False, masked=masked_at_dispatch
    )[rank]
    is_row = torch.arange(3 * tokens) < counts[:, None]
    assert torch.equal(counts, wanted.recv_count) and torch.equal(handle[1], wanted.ranges)
    assert torch.equal(rows[is_row], wanted.recv_x[is_row])

    if rank == 1:
        return
    buffer.low_latency_update_mask_buffer(1, True)
    sums, _, _ = buffer.low_latency_combine(outputs[rank], ids[rank], weights[rank], handle)
    masks = {"masked_at_dispatch": masked_at_dispatch, "masked": {1}}
    assert torch.equal(sums, spec.low_latency.combine(outputs, ids, weights, ids, **masks)[rank])

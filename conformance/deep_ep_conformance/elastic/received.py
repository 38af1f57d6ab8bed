"""Cuts what an `ElasticBuffer`'s dispatch returns down to what is specified."""

from typing import NamedTuple

from torch import Tensor

from ..cases import Step
from ..results import Results, on_cpu
from .inputs import Extent


class Received(NamedTuple):
    rows: Tensor
    scales: Tensor | None
    ids: Tensor | None
    weights: Tensor | None

    def without_padding(self, step: Step, extent: Extent) -> Results:
        kept = extent.with_gaps if step.zeroes_gaps else extent.filled

        def cut(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else on_cpu(tensor, kept)

        # Strides mean nothing in an empty tensor.
        scales = self.scales if step.has_column_major_scales else None
        return {
            "num_rows": [None if tensor is None else len(tensor) for tensor in self],
            "recv_x": cut(self.rows),
            "recv_scales": cut(self.scales),
            "the scales' strides": scales.stride()
            if scales is not None and scales.numel()
            else None,
            "recv_topk_idx": None if self.ids is None else on_cpu(self.ids),
            "recv_topk_weights": cut(self.weights),
        }


class HandleAttributes(NamedTuple):
    """A handle's attributes, by their names, and the caller's statistics."""

    topk_idx: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    num_recv_tokens_per_expert_list: list[int]
    overflowed: Tensor | None  # Only a call with a row budget needs to have it.
    statistics: Tensor | None

    def without_padding(self, step: Step, extent: Extent) -> Results:
        attributes = {
            name: on_cpu(value) if isinstance(value, Tensor) else value
            for name, value in self._asdict().items()
        }
        metadata = attributes.pop("recv_src_metadata")[: extent.num_arriving]
        return attributes | {
            "overflowed": attributes["overflowed"] if step.max_rows else None,
            "recv_src_metadata[:, 0]": metadata[:, 0],
            "recv_src_metadata[:, 2:]": metadata[:, 2:] if step.expands else None,
        }

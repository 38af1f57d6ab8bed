"""What a layer's dispatch leaves for its `grouped_mm` and `combine`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils import _pytree


@dataclass(eq=False, slots=True)
class Route:
    """Where a dispatch has put its N rows. As a sequence, it has only its first four fields.

    Attributes:
        weights: float32 `[N]`: each row's router weight. Gradients flow through it.
        words, num_tokens, topk: What `combine` follows.
        offsets: int32 `[L]`: where each group of rows ends, with its padding.
        counts: int32 `[L]`: each group's rows, without padding.
        overflowed: int32 `[1]`: 1 if `max_rows` has dropped a row on this rank, and otherwise 0.
        mapping: With B spare experts, int32 `[R, B]`: the expert in each rank's slots, or -1.
            `offsets` and `counts` then have L + B entries.
        lends: With those, int64 `[1]` on the CPU: 0 if the host knows that no slot is in use.
    """

    weights: Tensor
    words: Tensor
    num_tokens: int
    topk: int
    offsets: Tensor | None = None
    counts: Tensor | None = None
    overflowed: Tensor | None = None
    mapping: Tensor | None = None
    lends: Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.words, self.num_tokens, self.topk))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return len(self._fields)

    # The rest of what a named tuple has.
    _fields = ("weights", "words", "num_tokens", "topk")

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> "Route":
        return replace(self, **changes)


_pytree.register_dataclass(Route)

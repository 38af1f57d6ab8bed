"""The sizes of a model's MoE layer, as `--shape` takes them."""

from typing import NamedTuple

_LIMITS = {"tokens": 1 << 20, "hidden": 1 << 16, "top-k": 64, "experts": 4096}  # The reference's.


class Shape(NamedTuple):
    num_tokens: int  # On a rank.
    hidden: int
    topk: int
    num_experts: int  # On all ranks.

    def __str__(self) -> str:
        return f"{self.num_tokens} x {self.hidden}, top-{self.topk} of {self.num_experts}"

    @staticmethod
    def parse(text: str) -> "Shape":
        """From "4096,7168,8,256". Raises `ValueError` with what is wrong."""
        parts = [part.strip() for part in text.split(",")]
        if len(parts) != len(_LIMITS):
            raise ValueError(
                f"{text!r} is not four numbers: tokens,hidden,top-k,experts, as in 512,7168,8,256."
            )
        for part, (name, most) in zip(parts, _LIMITS.items(), strict=True):
            if not (part.isdecimal() and 1 <= int(part) <= most):
                raise ValueError(f"{name} must be a whole number from 1 to {most}, not {part!r}.")
        shape = Shape(*map(int, parts))
        if shape.topk > shape.num_experts:
            raise ValueError(f"top-{shape.topk} needs more than {shape.num_experts} experts.")
        return shape

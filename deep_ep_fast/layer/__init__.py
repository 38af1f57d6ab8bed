"""A differentiable dispatch and combine, for people who write their own model."""

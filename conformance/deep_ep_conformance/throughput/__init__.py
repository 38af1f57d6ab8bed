"""The steps of throughput mode.

`inputs` makes their tensors, and `driver` makes their calls on the module under test. `expected`
computes the right results with the reference backend, and `oracle` with the specification.
"""

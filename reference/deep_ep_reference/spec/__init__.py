"""The specification: what dispatch and combine compute, down to the bit.

Each function takes the inputs of all ranks, as lists of CPU tensors indexed by rank, and returns
the results of all ranks. Nothing here communicates, and no backend shares this code, so it can
judge any of them. It assumes valid inputs; errors, streams and timeouts are not its subject.

Read the modules in this order:

    rows         the two things that happen to rows: they are copied, or summed
    throughput   `Buffer`: layout, dispatch, dispatch with a handle, and combine
    elastic      `EPBuffer` and `ElasticBuffer`: two layouts, and three orders of summation
    hybrid       `HybridEPBuffer`: the same, routed by a map of all experts
    low_latency  `Buffer.low_latency_dispatch` and `low_latency_combine`, with masks
    fp8, fp4     the casts that a low-latency dispatch applies
    balancing    spare experts: the `lb_` calls, and the layer's plan

Sizes:

    R  ranks                     T  tokens of a rank; it may differ between ranks, and may be 0
    E  experts                   N  rows that a rank receives, padding included
    L  experts of a rank, E / R  M  the most tokens that a rank may send
    K  top-k                     H  hidden size

Expert e lives on rank e // L, where its *local id* is e % L. A *slot* is one entry of `topk_idx`,
which names an expert or is -1 for empty. `nodes` lists the ranks of each node in ascending order,
and the nodes by their lowest rank; None stands for a single node.

Four rules hold in all modes:

1. Rows arrive ordered by source rank, then source token. Where rows are grouped by expert, that
   is the order within each group.
2. A sum starts from zero, adds its terms in float32 in a stated order, and rounds once at the end.
   The modes differ in that order, and in which partial sums they round on the way.
3. A token with no expert is sent nowhere, and combines to zero plus its biases.
4. Padding never reaches a sum. It is zero here, but a backend may leave anything in it unless a
   docstring says otherwise.

A handle only remembers the routing of its dispatch. So where the API takes a handle, the functions
here take that routing again.

A round trip on two ranks with two experts each. Rank 0 has two tokens and rank 1 has one:

>>> import torch
>>> x = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0]])]
>>> topk_idx = [torch.tensor([[0, 1], [1, 2]]), torch.tensor([[3, -1]])]
>>> layouts = [throughput.layout(ids, num_experts=4, num_ranks=2) for ids in topk_idx]
>>> in_rank = [layout.is_token_in_rank for layout in layouts]
>>> per_expert = [layout.num_tokens_per_expert for layout in layouts]
>>> received = throughput.dispatch(x, in_rank, per_expert)
>>> [one.recv_x.tolist() for one in received]
[[[1.0], [2.0]], [[2.0], [3.0]]]

Say that the experts of rank 0 multiply by 10, and those of rank 1 by 100. The second token went
to both ranks, so it gets the sum of two rows:

>>> outputs = [received[0].recv_x * 10, received[1].recv_x * 100]
>>> [one.combined_x.tolist() for one in throughput.combine(outputs, in_rank)]
[[[10.0], [220.0]], [[300.0]]]
"""

from . import balancing, elastic, fp4, fp8, hybrid, low_latency, rows, throughput

__all__ = ["balancing", "elastic", "fp4", "fp8", "hybrid", "low_latency", "rows", "throughput"]

"""The fast path for groups that span nodes. csrc/rdma.h and docs/nodes.md have its terms."""

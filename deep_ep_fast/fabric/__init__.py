"""The fast path for groups that span nodes. csrc/fabric.h and docs/nodes.md have its terms."""

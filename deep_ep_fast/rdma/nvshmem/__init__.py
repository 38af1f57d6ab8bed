"""The transport between nodes, on NVSHMEM from NVIDIA's wheel."""

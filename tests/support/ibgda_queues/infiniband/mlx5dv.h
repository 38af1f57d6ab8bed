// All that NVSHMEM's IBGDA state needs of rdma-core: the size of an address vector.
#pragma once

struct mlx5_wqe_av {
  alignas(8) char bytes[48];
};

// Lays out what NVSHMEM's host library would give its IBGDA device code, with no card behind it.
#include <cstring>

#include "device_host/nvshmem_types.h"
#include "device_host_transport/nvshmem_common_ibgda.h"

constexpr int kMaxPes = 256, kRingSlots = 256;

// It is filled in on the host, and then copied to the GPU. Each PE has one queue pair.
struct Image {
  char rings[kMaxPes][kRingSlots * 64];  // __init__.py reads these.
  nvshmemi_ibgda_device_qp_t pairs[kMaxPes];
  nvshmemi_ibgda_device_cq_t completions[kMaxPes];
  alignas(64) char registers[kMaxPes][3][64];
  nvshmemi_ibgda_device_key_t keys[kMaxPes];
  void* no_mappings[kMaxPes];
  unsigned char switches[64];
};

extern "C" {

extern const size_t sizes[] = {sizeof(Image), sizeof(nvshmemi_ibgda_device_state_t),
                               sizeof(nvshmemi_device_host_state_t)};

// The three outputs are zeroed. A write to PE p gets the key p, and its offset in the heap.
void fill(Image* image, nvshmemi_ibgda_device_state_t* ibgda, nvshmemi_device_host_state_t* state,
          Image* on_gpu, int num_pes, void* heap, size_t heap_bytes) {
  for (int pe = 0; pe < num_pes; ++pe) {
    auto& pair = image->pairs[pe];
    pair.qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC, pair.qpn = pe;
    pair.tx_wq.nwqes = kRingSlots, pair.tx_wq.wqe = on_gpu->rings[pe];
    pair.tx_wq.cq = &on_gpu->completions[pe];
    pair.tx_wq.dbrec = reinterpret_cast<__be32*>(on_gpu->registers[pe][0]);
    pair.tx_wq.bf = on_gpu->registers[pe][1];
    auto& completions = image->completions[pe];
    completions.ncqes = kRingSlots, completions.cqe = on_gpu->registers[pe][2];
    completions.prod_idx = &on_gpu->pairs[pe].mvars.tx_wq.prod_idx;
    completions.cons_idx = &on_gpu->pairs[pe].mvars.tx_wq.cons_idx;
    image->keys[pe] = {__builtin_bswap32(pe), heap_bytes};
  }
  std::memcpy(ibgda->constmem.rkeys, image->keys, sizeof(ibgda->constmem.rkeys));
  ibgda->globalmem.rkeys = on_gpu->keys + NVSHMEMI_IBGDA_MAX_CONST_RKEYS;
  ibgda->constmem.lkeys[0].next_addr = reinterpret_cast<size_t>(heap) + heap_bytes;
  ibgda->globalmem.rcs = on_gpu->pairs, ibgda->globalmem.qp_group_switches = on_gpu->switches;
  ibgda->num_rc_per_pe = ibgda->num_qp_groups = ibgda->num_devices_initialized = 1;
  ibgda->ndcts_per_pe = ibgda->num_requests_in_batch = 1, ibgda->log2_cumem_granularity = 40;
  ibgda->rc_map_type = NVSHMEMI_IBGDA_DEVICE_QP_MAP_TYPE_CTA;
  ibgda->nic_buf_on_gpumem = ibgda->support_half_av_seg = ibgda->may_skip_cst = true;

  state->npes = num_pes, state->node_npes = 1, state->ibgda_is_initialized = true;
  state->heap_base = heap, state->heap_size = heap_bytes;
  state->job_connectivity = 1 << 3;  // NVSHMEMI_JOB_GPU_PROXY, whose header needs nvcc.
  state->peer_heap_base_p2p = state->peer_heap_base_remote = on_gpu->no_mappings;
}
}

// The memory and the kernel arguments of throughput mode between nodes. Like protocol.h, it is
// compiled for the host and for the GPU. docs/nodes.md describes the protocol.
#pragma once

#include "protocol.h"

namespace deep_ep_fast {

constexpr int kRdmaThreads = 512;
constexpr int kMaxChunkTokens = 32;  // Lane t of a warp handles token t of a chunk.
constexpr int kMaxMembers = 32;      // Of one node among several. Lane m handles the m-th.
constexpr int kMaxChunkSlots = 128;  // The ring slots of one link.
constexpr int kMaxLinkSlots = 2048;  // The ring slots of all nodes, or of all gateway channels.
constexpr int kMaxStages = 5;
constexpr int kChunkBits = 21;  // A ring's flags hold step << kChunkBits | chunk + 1.
constexpr u32 kManifestBytes = 384;
// The largest request of a combine: a manifest and the reduction orders.
constexpr u32 kRequestBytes = kManifestBytes + kMaxChunkTokens * kMaxMembers;

// What one rank of a node has in a chunk.
struct Share {
  u32 rows;   // A bit for each of the rows that the chunk holds for the node.
  u32 first;  // The place of the first, among all that the source sends to that rank.
};

// Opens a chunk, and says which of its rows go to which rank of the node.
struct Manifest {
  u32 num_rows;
  Share shares[kMaxMembers];
};
static_assert(sizeof(Manifest) <= kManifestBytes);

// One rank's part of a manifest, as the gateway passes it on.
struct Notice {
  u64 flag;
  Share share;
  u32 num_rows;
};

// The start of the staging. Flags only rise, and each has one writer at a time.
struct alignas(1024) ChunkFlags {
  Notice notices[kMaxRanks * kMaxChunkSlots];  // By source and ring slot.
  // By gateway channel and ring slot:
  u64 chunk_arrived[kMaxLinkSlots];
  u64 served[kMaxLinkSlots][kMaxMembers];  // That NVLink peer has read or written its rows.
  // By node and ring slot: the gateway has finished with the chunk, and in a combine sent its sums.
  u64 chunk_done[kMaxLinkSlots];

  // Only this rank touches the rest.
  alignas(128) u64 step;
  u32 is_agreed, most_tokens, ticket;
  u32 num_tokens[kMaxRanks];
  u32 chunk_tokens[kMaxLinkSlots];  // By node and ring slot: a bit for each token that went there.
  u64 summed[kMaxChunkSlots];
};

// How a throughput call divides the staging. It is the same on all ranks.
struct ChunkLayout {
  u32 tokens, slots;
  u32 lags[kMaxStages];  // Rounds by which each stage follows the first. All are below `slots`.
  u64 rows_bytes;        // The size of a full chunk's fields.
  // The size of a ring slot in the send buffers, and in the gateway's receive buffers.
  u64 send_buffer_bytes, recv_buffer_bytes;
  u64 recv_buffer_offset, sums_offset;  // From the send buffers, which follow the ChunkFlags.
};

struct RdmaMoveArgs {
  MoveArgs move;
  ChunkLayout chunks;
  i32 is_gather;
};

}  // namespace deep_ep_fast

// The memory and the kernel arguments of a group that spans nodes. Like protocol.h, it is compiled
// for the host and for the GPU. docs/nodes.md describes the protocol.
//
// A rank's *mates* are the ranks of its node, itself included. It maps their windows, and reaches
// all other ranks through the transport alone.
#pragma once

#include "protocol.h"

namespace deep_ep_fast {

using i16 = short;

constexpr int kMaxRanks = 512;
constexpr int kFabricThreads = 512;
constexpr int kMaxChunkTokens = 32;  // Lane t of a warp looks after token t of a chunk.
constexpr int kMaxChunkSlots = 128;  // For each link.
constexpr int kMaxLinkSlots = 2048;  // For all links of one kind.
constexpr int kMaxStages = 5;
constexpr int kMaxWaiters = 4096;  // Warps of a grid.
constexpr int kGreetingBanks = 4;  // Two by turns, and two more for every other generation.
constexpr int kChunkBits = 21;     // A ring's flags hold step << kChunkBits | chunk + 1.
constexpr int kStepBits = 33;      // Steps are generation << kStepBits | their count.
constexpr int kEpochBits = 48;     // So are epochs, with this many bits.
constexpr int kMaxGenerations = 1 << (64 - kChunkBits - kStepBits);
constexpr u32 kGreetingHeadBytes = 256, kManifestBytes = 384;
constexpr u32 kRequestBytes = kManifestBytes + kMaxChunkTokens * kMaxPeers;  // Of a combine.

// Memory of the same size on all ranks. An address in ours names the same place in theirs.
struct Window {
  u64 own;
  u64 mates[kMaxPeers];
};

// A source's rows enter a node at its *gateway* there: the rank with the same local index, modulo
// the node's size. The gateway keeps a *berth* for each such source. Berth 0 is for its own rows.
struct Atlas {
  // By rank.
  i16 pe[kMaxRanks];
  i16 node[kMaxRanks];
  i16 local[kMaxRanks];    // Its index in its node.
  i16 mate[kMaxRanks];     // The same, or -1 if it is on another node.
  i16 remote[kMaxRanks];   // Its place among the ranks of other nodes.
  i16 gateway[kMaxRanks];  // The local index of its gateway to our node.
  i16 berth[kMaxRanks];    // There.
  // By node.
  i16 own_gateway[kMaxRanks];  // A rank.
  i16 own_berth[kMaxRanks];
  i16 first_member[kMaxRanks + 1];
  i16 members[kMaxRanks];  // All ranks, node by node.
  i16 guests[kMaxRanks];   // The source of each of our berths.
};

// What one rank of a node has in a chunk.
struct Share {
  u32 rows;   // A bit for each of the rows that the chunk holds for the node.
  u32 first;  // The place of the first, among all that the source sends to that rank.
};

struct Manifest {
  u32 num_rows;
  Share shares[kMaxPeers];
};
static_assert(sizeof(Manifest) <= kManifestBytes);

struct Notice {
  u64 flag;
  Share share;
  u32 num_rows;
};

// This rank's own notes on the low-latency call in one inbox slot.
struct DecodeSlot {
  u64 bytes_sent[kMaxRanks];
  u32 num_jobs;
  char is_live[kMaxRanks];
  u32 num_entries[kMaxRanks], num_rows[kMaxRanks];  // That go to each rank.
  u32 first_entry[kMaxRanks + 1];                   // Of those that have come from each.
};

struct FabricLedger {
  u64 calls[kNumOperations];
  u64 bytes_sent[kMaxRanks];
  u64 waited_ns[kMaxRanks];
};

// The start of the main window. Flags only rise, and each has one writer at a time.
struct alignas(1024) FabricControl {
  // Written by peers. By their rank:
  u64 alarms[kMaxRanks];  // Its failure word.
  u64 greeted[kGreetingBanks][kMaxRanks];
  u64 arrived[kInboxSlots][kMaxRanks];  // 1 + the epoch of its low-latency call.
  u64 emptied[kInboxSlots][kMaxRanks];  // 1 + the last that it has finished with.
  u64 excuses[kMaxRanks];
  u64 has_left[kMaxRanks];
  Header headers[kInboxSlots][kMaxRanks];
  Notice notices[kMaxRanks * kMaxChunkSlots];
  // By berth and slot:
  u64 landed[kMaxLinkSlots];
  u64 served[kMaxLinkSlots][kMaxPeers];  // That mate has taken its rows, or given them.
  // By node and slot: the gateway has finished with the chunk, and in a combine sent its sums.
  u64 answered[kMaxLinkSlots];

  // Only this rank touches the rest.
  alignas(128) u64 failure;
  u64 step;   // Counts the throughput handshakes on which all ranks have agreed.
  u64 clock;  // The epoch of the next low-latency call.
  u64 epoch;  // That of the call whose kernels now run.
  u32 is_agreed, most_tokens, ticket;
  u32 has_moved_rows;         // As in Control.
  u64 greetings[kMaxRanks];   // Counts the handshakes with each rank, since masks leave some out.
  u64 allowances[kMaxRanks];  // The extra time that the current wait gives each.
  u32 num_tokens[kMaxRanks];
  u32 chunk_tokens[kMaxLinkSlots];  // By node and slot: a bit for each token that went there.
  u64 summed[kMaxChunkSlots];
  char is_masked[kMaxRanks];
  u64 hooks[kHookCells];
  DecodeSlot slots[kInboxSlots];
  Header drafts[kInboxSlots][kMaxRanks];

  // These outlast a recovery.
  alignas(128) Atlas atlas;
  FabricLedger ledger;
};

// A long wait. A rank's earliest one, by phase and then order, is what holds it up.
struct FabricWait {
  u64 tag, epoch, waited_ns;
  u32 phase, order;
  u32 is_open;
  i16 awaited[32];  // -1 for none.
};

// As `Report`. A failure word has the declarer in bits 16 to 31, and a detail below: the first
// rank awaited, or for kRejected as there.
struct FabricReport {
  alignas(64) u32 abort;
  alignas(64) u64 answer;
  u64 failure, rejection, heartbeat, timeout_ns, failed_tag;
  u32 operation;
  u64 silenced[kMaxRanks];
  i32 arriving_rows[kMaxRanks];
  i64 expert_counts[kMaxExperts];
  char is_member[kMaxRanks];
  Header headers[kMaxRanks];
  char reasons[kMaxRanks][kReasonBytes];
  FabricWait waits[kMaxWaiters];
  Mark marks[kMarks + 1];
};

// The first argument of every kernel.
struct Fabric {
  Window window;  // A FabricControl, the greetings, and the staging.
  FabricReport* report;
  u64 transport;  // Its own state, if it has any.
  u64 stamp_salt;
  u64 greetings_offset, greeting_bytes, staging_offset;
  i32 rank, num_ranks, num_nodes, num_mates, num_berths;
};

struct FabricLayoutArgs {
  LayoutArgs layout;
  u64 tokens_per_node;
  u32 index_bytes;
};

// How a throughput call divides the staging. It is the same on all ranks.
struct ChunkLayout {
  u32 tokens, slots;
  u32 lags[kMaxStages];  // Rounds by which each stage follows the first. All are below `slots`.
  u64 rows_bytes;        // Of a full chunk's fields.
  u64 outbox_bytes, landing_bytes;  // Of a slot.
  u64 landing_offset, sums_offset;  // In the staging, which begins with the outboxes.
};

struct FabricMoveArgs {
  MoveArgs move;
  ChunkLayout chunks;
  i32 is_gather;
};

// An inbox slot has a part for each source, then one in which to draft what goes to each rank of
// another node, and then scratch memory. A part holds counts, entries and rows.
struct DecodeShape {
  Window window;
  u64 slot_bytes, part_bytes, scratch_offset;
  PlanLayout plan;
  u32 row_bytes, row_stride, scale_words;
  u32 max_tokens, hidden, topk, experts_per_rank;
  u32 max_rows;  // Of a part.
  ElementType element;
  Cast cast;
};

struct DecodeArgs {
  Call call;
  u64 x, topk_idx, topk_weights, plan, result, scales, counts;
  Tally received, waited;
  u32 num_tokens, index_bytes;
  i32 hook_cell;  // -1 without a hook.
  i32 is_captured;
  DecodeShape shape;
};

struct FabricMaskArgs {
  u64 status;  // If not 0, the kernel only fills this.
  i32 rank, is_masked;
  i32 restarts;
  u32 generation;
};

}  // namespace deep_ep_fast

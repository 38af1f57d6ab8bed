// The memory that ranks share, and the arguments of each kernel. Compiled for the host and for the
// GPU, so it includes nothing. docs/architecture.md describes the protocol.
#pragma once

namespace deep_ep_fast {

using u8 = unsigned char;
using i16 = short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kMaxRanks = 512, kMaxRankWords = kMaxRanks / 32;
constexpr int kMaxPeers = 72;  // The ranks of a node.
constexpr int kMaxExperts = 4096;
constexpr int kMaxSegments = 128;
constexpr int kMaxRingSlots = 256;
constexpr int kSignatureWords = 12;
constexpr int kReasonBytes = 512;
constexpr int kCountingThreads = 1024;  // The one block of the layout kernel.
constexpr int kMaxWorkerWarps = 15;     // A 16th warp signals. A 17th would cost registers.
constexpr int kExchangeThreads = 512;   // A block of the decode kernels.
// Decode calls use the parts of the receive buffer, its *receive slots*, in rotation.
constexpr int kRecvSlots = 4;
constexpr int kHookCells = 256;
constexpr int kProgressRecords = 64;
constexpr int kWaitRecords = 4096;
constexpr int kNumOperations = 16;
constexpr int kSiteBits = 20;
constexpr int kLoadsInFlight = 8;     // The 16-byte loads that a decode lane issues at once.
constexpr u32 kChunkBytes = 32 * 16;  // What a warp loads with one instruction.
constexpr u32 kChunkChannels = 512, kChunksInFlight = 4;  // What a warp casts at once.

// The tensors that travel with a token.
enum Field { kRows, kScales, kIds, kWeights, kNumFields };

// A rank's local error in a call. The comments say what `Header::details` then holds.
enum ErrorCode : i32 {
  kNoError,
  kHostError,    // The class of the host's exception. Its message is the handshake's body.
  kBadExpertId,  // The token, the top-k slot and the id.
  kBadPlan,      // Nothing.
  kMasksRanks,   // Nothing. The call needs all ranks.
  kLeaving,      // Never in a header: the rank fails all ranks, and waits for none.
};

// A failure is one word, so that one compare-and-swap decides which came first:
//   generation << 48 | kind << 45 | the rank that declared it << 36 | w << 32 | awaited ranks
// Those are ranks 32 * w and up, with a bit each: the first 32 of which any was awaited.
// The generation counts restarts, so that a peer that has yet to restart cannot fail us again.
enum FailureKind : u32 {
  kHealthy,
  kTimedOut,
  kInterrupted,
  // The headers were invalid. In place of the awaited ranks, the word has 0 for a handshake's
  // headers, or 1 + the receive slot of a decode call's.
  kRejected,
  kOverrun,   // Sends and hooks do not pair up. Only graph replays can get past the host's check.
  kUnmapped,  // A graph's receive buffer was made while the awaited ranks were masked.
};

constexpr FailureKind kind_of(u64 failure) { return FailureKind(failure >> 45 & 7); }
constexpr u32 generation_of(u64 failure) { return failure >> 48; }
constexpr u64 healthy_word(u32 generation) { return u64{generation} << 48; }

// A place in a rank's arena, which every peer has mapped at some other address.
struct Location {
  u64 segment : 16;
  u64 offset : 48;
};

// What a rank tells one peer at the start of every call.
struct alignas(16) Header {
  u32 signature[kSignatureWords];
  u64 plan_id;
  u64 epoch;  // Of a decode call. In a handshake between nodes, of the writer's next one.
  i64 details[3];
  ErrorCode error_code;
  u8 syncs, is_low_latency;
  u8 in_arena;  // The writer's tensors are at `fields`. Otherwise their rows pass through a ring.
  u8 has_too_many_tokens;  // As in ExchangeArgs.
  i32 fixed_rows;
  u32 alignment;  // Of each expert's first expanded row.
  union {
    u32 num_segments;  // The arena segments in the writer's directory.
    u32 body_bytes;    // Between nodes, for a gateway that relays the message.
  };
  u32 num_mapped;  // The reader's segments that the writer has mapped.
  u32 ring_slots;  // The size of each ring in the writer's staging.
  i32 first_row;   // The reader's tokens are these rows of the writer's tensors.
  i32 num_rows;
  u32 num_expanded;  // As in MoveArgs.
  union {
    Location fields[kNumFields];
    u64 step;  // Between nodes: above all that the writer has used. rdma/chunk.cuh has the steps.
  };
};

// What the send phase of a decode call passes to its receive phase.
struct HookCell {
  u64 epoch;
  u32 live[kMaxRankWords];
};

// Each block adds its share of kWholeCall to a counter, so ranks need not know each other's grids.
// Counters are never cleared, and wrap just when the epoch does.
constexpr u64 kWholeCall = 1 << 18;
constexpr int kTicketBits = 16;

// The value of a receive slot's counters once all calls before `epoch` have finished with it.
constexpr u64 count_before(u64 epoch) { return epoch / kRecvSlots * kWholeCall; }

// The flags of decode calls. kernels/decode/exchange.cuh has their protocol.
struct RecvBufferControl {
  alignas(128) u64 arrived[kRecvSlots][kMaxRanks];  // The peer has sent to our receive slot.
  // Without atomics on peers, they write this in its place, and only we change `arrived`.
  u64 posted[kRecvSlots][kMaxRanks];
  // Credits: the peer has finished reading its own receive slot.
  u64 emptied[kRecvSlots][kMaxRanks];
  Header headers[kRecvSlots][kMaxRanks];
  u64 peer_heartbeats[kMaxRanks];  // Where and for how long the peer has been waiting itself.
  u64 has_masked_us[kMaxRanks];    // 1 + the generation in which the peer's timeout masked us.
  // The epoch of a call that the peer had sent only in part when it masked us.
  u64 partly_sent[kMaxRanks];

  // Only this rank writes the rest.
  alignas(128) u64 clock;  // epoch << kTicketBits | the tickets drawn in this call.
  alignas(128) u32 masked[kMaxRankWords];
  u32 has_joined_handshake;
  u32 last_heartbeat;  // When this rank last sent one through the network.
  HookCell hooks[kHookCells];
  Header send_headers[kRecvSlots][kMaxRanks];  // The network reads our headers here.
};

// Handshakes alternate between two banks, by the epoch's parity: a peer can be one call ahead, but
// not two, since it would need our next header. Handshakes that may leave masked ranks out have
// their own pair of banks, and odd generations have their own four.
constexpr int kBanks = 8;
constexpr int kGenerationBit = 32;  // Where the generation starts in a handshake's epoch.

// What a kernel that moves rows leaves for the later kernels of its call.
enum Outcome : u32 { kNotMoved, kMoved, kDecoded };

// By peer and ring slot. throughput/links.cuh has the rings within a node.
struct RingProgress {
  u32 token_bytes[kMaxPeers][kMaxRingSlots];  // What the tokens' rank has written or read.
  u32 stream_laps[kMaxPeers][kMaxRingSlots];  // How often the rows' rank has emptied or filled it.

  constexpr void clear(int peer, int slot) {
    token_bytes[peer][slot] = stream_laps[peer][slot] = 0;
  }
};

// What peers write and this rank polls.
struct Control {
  alignas(128) u64 failure;
  u64 newest_failure;  // Of any generation, for when this rank gets to that one.
  // Without atomics on peers, each leaves its failure here.
  alignas(128) u64 peer_failures[kMaxRanks];
  u64 opened[kBanks][kMaxRanks];  // The epoch of the peer's header.
  u64 closed[kMaxPeers];          // The last epoch in which it has finished with our memory.
  RingProgress rings;
  RecvBufferControl recv_buffer;

  // Only this rank touches the rest.
  alignas(128) u64 epoch;  // Rises by two a call, in device memory so that graph replays count too.
  u64 partial_epochs[kMaxRanks];  // By peer, for handshakes that may leave ranks out.
  u32 failure_reported;
  u32 blocks_started;
  u32 blocks_finished;
  Outcome outcome;
  // Copies of the Report's values, which are slow to read from the GPU.
  u32 relayed_segments[kMaxPeers];
  u32 relayed_mapped[kMaxPeers];
  alignas(128) u32 token_ticket;
  alignas(128) u32 stream_ticket[kMaxPeers];
  RingProgress own_rings;  // Without atomics on peers, we count here and store the sums to them.
};

// How memory is shared. All but the first use CUDA's virtual memory calls. The last is a descriptor
// too, of the host's memory, which makes every access as slow as on a real link.
enum HandleKind : i32 { kIpc, kDescriptor, kFabric, kHostDescriptor };

struct MemoryHandle {
  struct Words {
    char bytes[64];
  } words;
  u64 bytes;
  HandleKind kind;
};

// A segment of the arena, as its owner offers it to the peers.
struct DirectoryEntry {
  MemoryHandle handle;
  u32 serial;  // Counts the owner's segments from 1, and is never reused. 0 for no segment.
};

// Written by this rank's host, in stream order. Peers' hosts read the directory.
struct Mappings {
  u64 regions[kMaxRanks];  // 0 for a rank of another node.
  u64 segments[kMaxPeers][kMaxSegments];
  u32 num_mapped[kMaxPeers];  // The serial up to which this rank has mapped the peer's segments.
  u32 num_segments;           // The last serial in the directory.
  DirectoryEntry directory[kMaxSegments];
  u32 has_unmapped[kMaxPeers];  // Written by the peer's host: it will not touch our memory again.
};

// Totals of this rank's calls, graph replays included. They outlast a recovery.
struct alignas(128) Counters {
  u64 calls[kNumOperations];
  u64 bytes_sent[kMaxRanks];
  u64 waited_ns[kMaxRanks];
};

// Only for a group that spans nodes. A rank's *NVLink peers* are the ranks of its node, itself
// included, and all others are *remote*.
//
// In throughput mode a source's rows enter a node at its *gateway* there: the rank with the same
// local index, modulo the node's size. The gateway keeps a *channel* for each such source. Channel
// 0 is for its own rows.
struct TopologyTable {
  // By rank.
  i16 pe[kMaxRanks];  // Its name in the transport.
  i16 node[kMaxRanks];
  i16 local[kMaxRanks];    // Its index in its node.
  i16 place[kMaxRanks];    // Its index in `neighbours`.
  i16 gateway[kMaxRanks];  // The rank that is its gateway to our node.
  i16 channel[kMaxRanks];  // Its channel at that gateway.
  // By node.
  i16 own_gateway[kMaxRanks];  // The rank that is our gateway to that node.
  i16 own_channel[kMaxRanks];
  i16 first_member[kMaxRanks + 1];
  i16 members[kMaxRanks];          // All ranks, node by node.
  i16 neighbours[kMaxRanks];       // Our NVLink peers, and then the remote ranks.
  i16 channel_sources[kMaxRanks];  // The source of each of our channels.
};

// One allocation a rank, mapped by its NVLink peers. The handshakes' messages follow it, and then
// the staging.
struct alignas(1024) Region {
  Control control;
  Mappings mappings;
  Counters counters;
  TopologyTable topology;
};

// Between nodes a region starts on a page, and its messages on the next. They have a size that
// divides a page, so no header or message lies in two. sync/peers.cuh says why.
constexpr u64 kNetworkPageBytes = 2 << 20;
static_assert(sizeof(Region) <= kNetworkPageBytes);
constexpr u64 messages_offset(bool spans_nodes) {
  return spans_nodes ? kNetworkPageBytes : sizeof(Region);
}

// What a kernel can wait for, in the order in which each mode does. The last is the rank's own
// GEMM.
enum Phase : u32 { kCredits, kArrivals, kHeaders, kRings, kClosing, kSignals, kNumPhases };

// A wait of more than a millisecond. It is kept if the call fails. A rank's earliest one, by phase
// and then by order, is what holds it up.
struct Wait {
  u64 tag, epoch, waited_ns;
  Phase phase;
  u32 order, is_open;
  u32 awaited[kMaxRankWords];
};

// Written by a kernel that has sent its part of a call, with one 16-byte store.
struct alignas(16) ProgressRecord {
  u64 tag;
  u64 progress;  // epoch << 2 | kLowLatencyFlag | kFinishedFlag
};
constexpr u64 kFinishedFlag = 1, kLowLatencyFlag = 2;

// Pinned host memory: how kernels and their host talk without a CUDA call.
struct Report {
  alignas(64) u32 abort;         // The host writes 1 + the generation whose waits are to end.
  alignas(64) u64 completed_id;  // Echoes `Call::request_id` once everything below is in place.
  u64 failure;                   // Lasts until recovery.
  u64 rejection;                 // The failure word of call `completed_id`, if it was rejected.
  u64 heartbeat;                 // Changes for as long as a kernel waits.
  u64 timeout_ns;                // The timeout, the operation and the tag of the call that failed.
  u32 operation;
  u64 failed_tag;
  Wait waits[kWaitRecords];  // One for each phase. The others are for warps between nodes.
  // The tag of the call whose timeout masked that rank. The host clears it.
  u64 silenced[kMaxRanks];
  u32 peer_segments[kMaxPeers];
  u32 peer_mapped[kMaxPeers];
  i32 arriving_rows[kMaxRanks];  // The rows that each rank will receive.
  i64 expert_counts[kMaxExperts];
  u32 members[kMaxRankWords];  // The ranks whose headers follow.
  Header headers[kMaxRanks];   // Of a rejected call, or of a header exchange with a plan id.
  char reasons[kMaxRanks][kReasonBytes];
  // Indexed by the call's number. The last is for graph replays.
  ProgressRecord progress_records[kProgressRecords + 1];
};

// The first argument of every kernel but local.cu's, which take a `Group`.
struct Node {
  Region* region;
  Report* report;
  u64 staging_offset, staging_bytes_per_peer;
  u32 message_bytes;  // Of a handshake: a Header and the largest body.
  i32 rank, num_ranks;
  // Only between nodes.
  i32 local_rank, num_nvl_peers, num_nodes, num_channels;
  i32 is_rail_only;  // The network joins only ranks with the same local index.
  u64 transport;     // The address of the transport's state, if it has any.
};

struct Call {
  u32 signature[kSignatureWords];
  u64 timeout_ns;
  u64 request_id;  // If not 0, the host waits for the kernel to echo it in the Report.
  u64 tag;  // The host's number for the call << kSiteBits | its site. A replay has no number.
  i32 syncs;
  i32 is_low_latency;  // Masked ranks take no part.
  i32 masks;           // A rank that stays silent is masked, and the call goes on.
  i32 operation;       // The index into `Counters::calls`.
};

// Tensors are passed as addresses; an absent one is 0.
struct LayoutArgs {
  u64 topk_idx, tokens_per_rank, tokens_per_node, slots_per_expert, is_token_in_rank;
  i32 num_tokens, topk, num_experts;
};

struct HeaderArgs {
  Call call;
  u64 plan_id;  // If not 0, the hosts get each other's `reason`.
  ErrorCode error_code;
  i32 error_class;
  i32 ends_call;
  char reason[kReasonBytes];
};

// Scatter moves `tokens` to `rows`, and gather sums `rows` into `tokens`.
struct MoveArgs {
  Call call;
  u64 send_index, rank_prefix, plan_id;
  u64 tokens[kNumFields];  // [num_tokens, field_bytes]
  u64 rows[kNumFields];    // [num_rows, field_bytes]
  u32 field_bytes[kNumFields];
  Location locations[kNumFields];  // Of `rows`, if `in_arena`.
  // If not 0, `rows[kRows]` is expanded and has this many rows. A scatter then writes each token's
  // first row on a rank, by `send_rows`. A gather sums the rows of a token's `slots` as it sends.
  u32 num_expanded;
  u64 send_rows, slots;
  u64 biases[2];
  u64 orders;  // If `in_topk_order`: each token's ranks in top-k order, and then its nodes.
  i32 in_topk_order, order_width;
  i32 in_arena;
  i32 may_be_decoded;  // As in ElasticArgs.
  i32 num_tokens, num_rows, topk, experts_per_rank;
  u32 ring_slots;
  u32 ring_slot_rows;  // The rows in a ring slot. Must be the same on all ranks.
  u32 buffer_bytes;    // Shared memory for each worker warp; 0 turns bulk copies off.
  u32 stream_warps;    // The most workers of a block that serve the rings.
  u32 part_bytes;      // The bytes of a token's row that a gathering warp claims at once.
};

enum ElementType : i32 { kBFloat16, kFloat16, kFloat32 };
// Python passes the index in its own `Cast`, so the orders must match.
enum Cast : i32 { kNoCast, kFp8, kFp8PowerOfTwo, kFp8Ue8m0, kNvfp4 };

// A caller's vector of statistics.
struct StatsVector {
  u64 address;
  i64 stride;  // In elements.
  i32 element_bytes;
};

// Where the parts of a plan start. expert_plan.py in the reference describes them.
struct PlanLayout {
  u64 plan_id, ranges, routes, num_routes, source_tokens, sent_ids, own_rows;
  u64 sent_routes, sent_starts, return_starts;
};

// Divides numbers below 2^31 by multiplying.
struct Divisor {
  u32 value, multiplier, shift;

  constexpr u32 quotient(u32 number) const { return u64{number} * multiplier >> shift; }
  constexpr u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

struct MaskArgs {
  u64 status;  // If not 0, the kernel only fills this.
  i32 drains;  // Whether it only waits until all that we have sent through the network has landed.
  i32 rank, is_masked;
  i32 restarts;  // Whether to start a new generation, from the values below.
  u32 generation;
  u64 epoch;
  u64 recv_buffer_epoch;  // A multiple of kRecvSlots.
};

}  // namespace deep_ep_fast

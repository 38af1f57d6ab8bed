// The memory that ranks share, and the arguments of each kernel. Compiled for the host and for the
// GPU, so it includes nothing. docs/architecture.md describes the protocol.
#pragma once

namespace deep_ep_fast {

using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kMaxPeers = 32;  // Lane p of a warp looks after rank p.
constexpr int kMaxExperts = 4096;
constexpr int kMaxSegments = 128;
constexpr int kMaxRingSlots = 256;
constexpr int kSignatureWords = 12;
constexpr int kReasonBytes = 512;
constexpr int kCountingThreads = 1024;  // The one block of the layout and plan kernels.
constexpr int kMaxWorkerWarps = 15;     // One more signals. A 17th would cost registers.
constexpr int kExchangeThreads = 512;   // A block of the low-latency kernels.
constexpr int kInboxSlots = 4;
constexpr int kHookCells = 256;
constexpr int kMarks = 64;
constexpr int kNumOperations = 16;
constexpr int kSiteBits = 20;
constexpr int kLoadsInFlight = 8;  // Of 16 bytes, in each lane of a low-latency kernel.
constexpr u32 kChunkChannels = 512, kChunksInFlight = 4;  // What a warp casts to FP8 at once.

// The tensors that travel with a token.
enum Field { kRows, kScales, kIds, kWeights, kNumFields };

// Why a rank objects to a call, and what `Header::details` then holds.
enum Objection : i32 {
  kNoObjection,
  kRefused,      // The error's class. The reason is in `Control::reasons`.
  kBadExpertId,  // Token, slot, value.
  kBadPlan,      // Nothing.
  kMasksRanks,   // Nothing. The call needs all ranks.
  kLeaving,      // Never in a header: the rank fails all ranks, and waits for none.
};

// A failure is one word, so that one compare-and-swap settles it:
// generation << 48 | kind << 40 | the rank that declared it << 32 | the ranks that it awaited.
// The generation counts restarts, so that a peer that has yet to restart cannot fail us again.
enum FailureKind : u32 {
  kHealthy,
  kTimedOut,
  kInterrupted,
  kRejected,  // In place of the mask: 0 for a handshake's headers, or 1 + an inbox slot for its.
  kOverrun,   // Sends and hooks do not pair up. Only graph replays can get past the host's check.
  kUnmapped,  // A graph's inbox was made while the ranks in the mask were masked.
};

constexpr FailureKind kind_of(u64 failure) { return FailureKind(failure >> 40 & 0xff); }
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
  u64 stamp;
  u64 epoch;  // Only in low-latency mode.
  i64 details[3];
  Objection objection;
  i32 syncs;
  i32 is_low_latency;
  i32 fixed_rows;
  u32 num_segments;  // In the writer's directory.
  u32 num_mapped;    // Of the reader's segments, by the writer.
  u32 ring_slots;    // Of the rings in the writer's staging.
  i32 first_row;     // The reader's tokens are these rows of the writer's tensors.
  i32 num_rows;
  i32 in_arena;  // Those tensors are at `fields`. Otherwise their rows pass through a ring.
  Location fields[kNumFields];
};

// A low-latency call as its sending half saw it.
struct Turn {
  u64 epoch;  // Counts calls, in 48 bits. The call's inbox slot is epoch % kInboxSlots.
  u32 live;   // The ranks that are not masked.
};

// Each block adds its share of kWholeCall to a counter, so ranks need not know each other's grids.
// Counters are never cleared, and wrap just when the epoch does.
constexpr u64 kWholeCall = 1 << 18;
constexpr int kTicketBits = 16;

// What a slot's counters read once all calls before this epoch's are through it.
constexpr u64 count_before(u64 epoch) { return epoch / kInboxSlots * kWholeCall; }

struct InboxControl {
  alignas(128) u64 arrived[kInboxSlots][kMaxPeers];  // The peer has filled its part of our slot.
  u64 emptied[kInboxSlots][kMaxPeers];               // The peer has finished with its own slot.
  Header headers[kInboxSlots][kMaxPeers];
  u64 excuses[kMaxPeers];   // Where and for how long the peer has been waiting itself.
  u32 has_left[kMaxPeers];  // 1 + the generation in which the peer's timeout masked us.
  u64 torn[kMaxPeers];      // The epoch of a call in the midst of whose sending it did so.

  // Only this rank writes the rest.
  alignas(128) u64 clock;  // epoch << kTicketBits | the tickets drawn in this call.
  alignas(128) u32 masked;
  u32 has_joined_handshake;
  Turn hooks[kHookCells];
};

// Handshakes take turns between two banks, by the epoch's parity: a peer can be one call ahead, but
// not two, since that takes our next header. Those that may leave masked ranks out have a pair of
// their own, and so has every other generation.
constexpr int kBanks = 8;
constexpr int kGenerationBit = 32;  // In a handshake's epoch.

// What peers write and this rank polls.
struct Control {
  alignas(128) u64 failure;
  u64 newest_failure;  // Of any generation, for when this rank gets to that one.
  alignas(128) u64 opened[kBanks][kMaxPeers];  // The epoch of the peer's header.
  u64 closed[kMaxPeers];  // The last epoch in which it has finished with our memory.
  Header headers[kBanks][kMaxPeers];
  i32 rank_counts[2][kMaxPeers][kMaxPeers];
  i32 expert_counts[2][kMaxExperts];
  char reasons[kBanks][kMaxPeers][kReasonBytes];
  u32 token_progress[kMaxPeers][kMaxRingSlots];   // Row bytes that the peer wrote or read there.
  u32 stream_progress[kMaxPeers][kMaxRingSlots];  // Times that it filled or emptied that slot.
  InboxControl inbox;

  // Only this rank touches the rest.
  alignas(128) u64 epoch;  // Rises by two a call, in device memory so that graph replays count too.
  u64 partial_epochs[kMaxPeers];  // Counts those handshakes, with each peer.
  u32 failure_reported;
  u32 blocks_started;
  u32 blocks_finished;
  u32 has_moved_rows;               // Whether the last scatter or gather succeeded.
  u32 relayed_segments[kMaxPeers];  // Copies of the Report's, which is slow to read from here.
  u32 relayed_mapped[kMaxPeers];
  alignas(128) u32 token_ticket;
  alignas(128) u32 stream_ticket[kMaxPeers];
};

struct IpcHandle {
  char bytes[64];
};

// Written by this rank's host, in stream order. Peers' hosts read the directory.
struct Mappings {
  u64 regions[kMaxPeers];
  u64 segments[kMaxPeers][kMaxSegments];
  u32 num_mapped[kMaxPeers];
  u32 num_segments;
  IpcHandle directory[kMaxSegments];
};

// Totals of this rank's calls, graph replays included. They outlast a recovery.
struct alignas(128) Ledger {
  u64 calls[kNumOperations];
  u64 bytes_sent[kMaxPeers];
  u64 waited_ns[kMaxPeers];
};

// One allocation a rank, mapped by all peers. The staging follows it, in equal parts per peer.
struct alignas(1024) Region {
  Control control;
  Mappings mappings;
  Ledger ledger;
};

// What a kernel can wait for, in the order in which each mode does.
enum Phase : u32 { kCredits, kArrivals, kHeaders, kRings, kClosing, kNumPhases };

// A wait of more than a millisecond. It stays if the call fails.
struct Wait {
  u64 tag, epoch, waited_ns;
  u32 awaited;  // 0 if there is none.
};

// Left by a kernel that has sent its part of a call. One store writes it.
struct alignas(16) Mark {
  u64 tag;
  u64 progress;  // epoch << 2 | kLowLatencyMark | kFinishedMark
};
constexpr u64 kFinishedMark = 1, kLowLatencyMark = 2;

// Pinned host memory: how kernels and their host talk without a CUDA call.
struct Report {
  alignas(64) u32 abort;   // The host writes 1 + the generation whose waits are to end.
  alignas(64) u64 answer;  // Echoes `Call::question` once everything below is in place.
  u64 failure;             // Lasts until recovery.
  u64 rejection;           // Of the answered call alone.
  u64 heartbeat;           // Changes for as long as a kernel waits.
  u64 timeout_ns;          // Of the call that failed.
  u32 operation;           // Likewise.
  u64 failed_tag;
  Wait waits[kNumPhases];
  u64 silenced[kMaxPeers];  // The tag of the call whose timeout masked that rank. The host clears
                            // it.
  u32 peer_segments[kMaxPeers];
  u32 peer_mapped[kMaxPeers];
  i32 arriving_rows[kMaxPeers];  // At each rank.
  i64 expert_counts[kMaxExperts];
  u32 members;                // The ranks whose headers follow.
  Header headers[kMaxPeers];  // Of a rejected call, or of an announcement with a stamp.
  char reasons[kMaxPeers][kReasonBytes];
  Mark marks[kMarks + 1];  // By the call's number. The last is for graph replays.
};

// The first argument of every kernel.
struct Node {
  Region* region;
  Report* report;
  u64 staging_bytes_per_peer;
  i32 rank;
  i32 num_ranks;
};

struct Call {
  u32 signature[kSignatureWords];
  u64 timeout_ns;
  u64 question;  // Not zero if the host waits for this kernel's answer.
  u64 tag;       // The host's number for the call << kSiteBits | its site. A replay has no number.
  i32 syncs;
  i32 is_low_latency;  // Masked ranks take no part.
  i32 masks;           // A rank that stays silent is masked, and the call goes on.
  i32 operation;       // In the ledger.
};

// Tensors are passed as addresses; an absent one is 0.
struct LayoutArgs {
  u64 topk_idx, tokens_per_rank, slots_per_expert, is_token_in_rank;
  i32 num_tokens, topk, num_experts;
};

struct AnnounceArgs {
  Call call;
  u64 stamp;  // If not 0, the hosts get each other's `reason`.
  Objection objection;
  i32 error_class;
  i32 ends_call;
  char reason[kReasonBytes];
};

struct PlanArgs {
  Call call;
  u64 is_token_in_rank, slots_per_expert, topk_idx;
  u64 send_index, rank_prefix, stamp;
  i32 num_tokens, topk, index_bytes, num_experts, fixed_rows;

  // Only for an ElasticBuffer.
  i32 refuses_repeats;  // Of an expert, within a token.
  i32 max_tokens;
  u64 most_tokens;    // Gets the largest `max_tokens` of any rank.
  u64 earlier_stamp;  // Of the plan whose rows now go back, which must be the same on all ranks.
};

// Scatter moves `tokens` to `rows`, and gather sums `rows` into `tokens`.
struct MoveArgs {
  Call call;
  u64 send_index, rank_prefix, stamp;
  u64 tokens[kNumFields];  // [num_tokens, field_bytes]
  u64 rows[kNumFields];    // [num_rows, field_bytes]
  u32 field_bytes[kNumFields];
  Location locations[kNumFields];  // Of `rows`, if `in_arena`.
  u64 biases[2];
  u64 orders;  // A SlotPlan's, if `is_by_slot`.
  i32 is_by_slot, order_width;
  i32 in_arena;
  i32 num_tokens, num_rows, topk, experts_per_rank;
  u32 ring_slots;
  u32 slot_rows;     // Must be the same on all ranks.
  u32 buffer_bytes;  // Shared memory for each worker warp; 0 turns bulk copies off.
  u32 stream_warps;  // The most workers of a block that serve the rings.
  u32 part_bytes;    // Of a token's row, that a gathering warp claims at once.
};

enum ElementType : i32 { kBFloat16, kFloat16, kFloat32 };
enum Cast : i32 { kNoCast, kFp8, kFp8PowerOfTwo, kFp8Ue8m0 };

// A caller's vector of statistics.
struct Tally {
  u64 address;
  i64 stride;  // In elements.
  i32 element_bytes;
};

// Where the parts of a plan start, in words. expert_plan.py in the reference describes them.
struct PlanLayout {
  u64 stamp, ranges, routes, num_routes, source_tokens, sent_ids, own_rows;
};

// A dispatch's inbox slot holds, for each source, counts [L], routes [M * K] and rows [M], each row
// followed by its scales. A combine's holds our terms [M * K] in place of counts, and rows [M * K].
// The pitches are the bytes between two sources' parts, and 0 where they share one.
struct ExchangeShape {
  u64 slot_bytes, routes_offset, rows_offset;
  u64 counts_pitch, routes_pitch, rows_pitch;
  PlanLayout plan;
  u32 row_bytes, row_stride, scale_words;
  u32 max_tokens, hidden, topk, experts_per_rank;
  u32 tile_words;  // Of shared memory for each expert, with a bit for each token.
  ElementType element;
  Cast cast;
  u64 inboxes[kMaxPeers];
};

// Divides numbers below 2^31 by multiplying.
struct Divisor {
  u32 value, multiplier, shift;

  constexpr u32 quotient(u32 number) const { return u64{number} * multiplier >> shift; }
  constexpr u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

// A dispatch's items are the pieces in which warps send tokens: piece * T + token. A combine's are
// the chunks in which they sum them: token * chunks + chunk.
struct ExchangeWork {
  Divisor topk, experts_per_rank, max_tokens, num_ranks;
  Divisor parts;  // Of a row.
  u32 part_bytes;
  Divisor items;  // T, or the chunks of a token.
  u32 num_items;
  u32 run;              // The chunks that a warp casts in a piece, or sums in all.
  i32 stages_own_rows;  // Otherwise combine sums them where they lie.
};

// Low-latency dispatch and combine. A call with a hook is launched twice: to send, and to receive.
struct ExchangeArgs {
  Call call;
  u64 x, topk_idx, topk_weights, plan, result, scales, counts;
  Tally received, waited;
  u32 num_tokens, index_bytes;
  i32 sends, receives;
  i32 hook_cell;  // Carries the Turn from one launch to the other.
  i32 is_captured;
  ExchangeWork work;
  ExchangeShape shape;
};

struct MaskArgs {
  u64 status;  // If not 0, the kernel only fills this.
  u32 to_mask, to_unmask;
  i32 restarts;  // Then the rest say from where.
  u32 generation;
  u64 epoch;
  u64 inbox_epoch;  // It falls into slot 0.
};

}  // namespace deep_ep_fast

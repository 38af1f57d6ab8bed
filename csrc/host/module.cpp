// The Python bindings: deep_ep_fast.cuda._native. `_native.pyi` lists them with their types.
#include "../balance.h"
#include "binding.h"
#include "dump_writer.h"
#include "endpoint.h"
#include "tensors.h"

using namespace deep_ep_fast;

namespace {

// A handshake that moves no rows. With a plan id, the hosts get each other's `text`.
void exchange_headers(Queue& queue, u64 stream, u64 tag, u64 request_id, const Call& call,
                      bool syncs, u64 plan_id, ErrorCode error_code, int error_class,
                      const std::string& text, bool ends_call) {
  HeaderArgs args{call, plan_id, error_code, error_class, ends_call, {}};
  args.call.tag = tag, args.call.request_id = request_id, args.call.syncs = syncs;
  text.copy(args.reason, kReasonBytes - 1);
  Batch batch(queue, stream, Replays::kOrdered);
  batch.launch("exchange_headers", {1, 32, 0}, &args);
}

// The results: tokens per rank, tokens per node, slots per expert, and is_token_in_rank.
void layout(Queue& queue, u64 stream, u64 topk_idx, i32 num_tokens, i32 topk, u32 index_bytes,
            i32 num_experts, const Fields& results) {
  Batch batch(queue, stream, Replays::kOrdered);
  LayoutArgs args{topk_idx,   results[0], results[1], results[2],
                  results[3], num_tokens, topk,       num_experts};
  batch.launch(index_bytes == 8 ? "layout_int64" : "layout_int32", {1, kCountingThreads, 0}, &args);
}

// `given` has the routing map, the ids and the probabilities, in the places of a dispatch's fields.
void read_maps(Queue& queue, u64 stream, const Fields& given, const Fields& results, u32 num_tokens,
               u32 topk, u32 index_bytes, u32 num_experts, u32 blocks) {
  PlanArgs args{};
  ElasticArgs& local = args.local;
  assign(local.given, given);
  assign(local.results, results);
  local.num_tokens = num_tokens, local.topk = topk, local.index_bytes = index_bytes;
  local.by_ranks = divisor(1), local.experts_per_rank = num_experts, args.reads_maps = true;
  blocks = std::min(blocks, num_tokens / (kElasticThreads / 32) + 1);
  queue.launch_apart(stream, "plan", {blocks, kElasticThreads, 0}, &args);
}

BalanceArgs balance_args(BalancePass pass, const Fields& tensors, u32 num_spares,
                         u32 experts_per_rank) {
  BalanceArgs args{};
  args.pass = pass, args.num_spares = num_spares, args.experts_per_rank = experts_per_rank;
  args.mapping = tensors[0], args.given = tensors[1], args.result = tensors[2];
  return args;
}

// In order with the queue's other kernels, since it reads rows that a later call may write again.
void launch_balance(Queue& queue, u64 stream, u32 blocks, BalanceArgs args) {
  Batch batch(queue, stream, Replays::kOrdered);
  batch.launch_local("balance", {blocks, kElasticThreads, sizeof(BalanceTables)}, &args);
}

// The tensors: the mapping, the given ids, the new ids and the counts.
void lend(Queue& queue, u64 stream, const Fields& tensors, u32 num_spares, u32 experts_per_rank,
          u32 num_experts, u32 num_ids, u32 index_bytes, u32 num_nodes, u32 blocks) {
  BalanceArgs args = balance_args(kLend, tensors, num_spares, experts_per_rank);
  args.counts = tensors[3], args.num_experts = num_experts, args.num_nodes = num_nodes;
  args.num_ids = num_ids, args.index_bytes = index_bytes;
  launch_balance(queue, stream, std::min(blocks, num_ids / kElasticThreads + 1), args);
}

// The tensors: the mapping, the rows that have arrived and the target.
void place(Queue& queue, u64 stream, const Fields& tensors, u32 num_spares, u32 experts_per_rank,
           u64 row_bytes, bool adds, ElementType element, u32 blocks) {
  BalanceArgs args =
      balance_args(adds ? kAddSlots : kFillSlots, tensors, num_spares, experts_per_rank);
  args.row_bytes = row_bytes, args.element = element;
  launch_balance(queue, stream, std::min<u64>(blocks, row_bytes / 16 / kElasticThreads + 1), args);
}

std::unique_ptr<Allocation> trial_memory(int device, HandleKind kind) {
  const cu::Handle context = cu::primary_context(device);
  const cu::ContextScope scope(context);
  return std::make_unique<Allocation>(context, 1, kind);
}

void try_mapping(int device, const MemoryHandle& handle) {
  const cu::ContextScope scope(cu::primary_context(device));
  Mapping::open(handle).close();
}

// CUDA IPC for memory that is not ours. Gives the allocation around `address`, and the offset
// there.
std::pair<MemoryHandle, u64> export_foreign(int device, cu::Address address) {
  const cu::ContextScope scope(cu::primary_context(device));
  cu::Address base;
  size_t bytes;
  cu::driver().address_range(&base, &bytes, address);
  MemoryHandle handle{{}, bytes, kIpc};
  cu::driver().export_memory(&handle.words, base);
  return {handle, address - base};
}

cu::Address map_foreign(int device, const MemoryHandle& handle) {
  const cu::ContextScope scope(cu::primary_context(device));
  return Mapping::open(handle).address;
}

void unmap_foreign(int device, cu::Address address) {
  const cu::ContextScope scope(cu::primary_context(device));
  Mapping{address, 0}.close();
}

u64 new_stream(int device) {
  const cu::ContextScope scope(cu::primary_context(device));
  cu::Handle stream;
  cu::driver().create_stream(&stream, cu::kNonBlockingStream);
  return reinterpret_cast<u64>(stream);
}

std::vector<int> ranks_in(const u32* words, int num_words = kMaxRankWords, int first_rank = 0) {
  std::vector<int> ranks;
  for (int bit = 0; bit < 32 * num_words; ++bit) {
    if (words[bit / 32] >> bit % 32 & 1) ranks.push_back(first_rank + bit);
  }
  return ranks;
}

// Blocks that have nothing to send are a phase ahead of the others.
std::optional<Wait> earliest_wait(const Report& report) {
  const auto place = [](const Wait& wait) { return std::pair{wait.phase, wait.order}; };
  std::optional<Wait> earliest;
  for (const Wait& record : report.waits) {
    if (!read_fresh(record.is_open)) continue;
    const Wait wait = record;
    if (!earliest || place(wait) < place(*earliest)) earliest = wait;
    if (place(wait) != place(*earliest)) continue;
    for (int word = 0; word < kMaxRankWords; ++word) earliest->awaited[word] |= wait.awaited[word];
  }
  return earliest;
}

// The failure's kind, the rank that declared it, and those that it awaited.
auto blame(const Report& report) {
  const u64 failure = read_fresh(report.failure);
  const u32 awaited = failure;
  return std::tuple{kind_of(failure), failure >> 36 & 511,
                    ranks_in(&awaited, 1, 32 * (failure >> 32 & 15))};
}

// Each one's tag and epoch, and whether it is of low-latency mode, and finished.
auto progress_records(const Report& report) {
  std::vector<std::tuple<u64, u64, bool, bool>> records;
  for (const auto [tag, progress] : report.progress_records) {
    if (tag == 0) continue;
    records.emplace_back(tag, progress >> 2, progress & kLowLatencyFlag, progress & kFinishedFlag);
  }
  return records;
}

void bind_reports(py::module_& module) {
  py::enum_<ErrorCode>(module, "ErrorCode")
      .value("NONE", kNoError)
      .value("HOST_ERROR", kHostError)
      .value("BAD_EXPERT_ID", kBadExpertId)
      .value("BAD_PLAN", kBadPlan)
      .value("MASKS_RANKS", kMasksRanks)
      .value("LEAVING", kLeaving);
  py::enum_<FailureKind>(module, "FailureKind")
      .value("TIMED_OUT", kTimedOut)
      .value("INTERRUPTED", kInterrupted)
      .value("REJECTED", kRejected)
      .value("OVERRUN", kOverrun)
      .value("UNMAPPED", kUnmapped);
  py::class_<Header>(module, "Header")
      .ARRAY(Header, signature)
      .ARRAY(Header, details)
      .READ_ONLY(Header, plan_id)
      .READ_ONLY(Header, error_code)
      .READ_ONLY(Header, syncs)
      .READ_ONLY(Header, fixed_rows);
  py::enum_<Phase>(module, "Phase")
      .value("CREDITS", kCredits)
      .value("ARRIVALS", kArrivals)
      .value("HEADERS", kHeaders)
      .value("RINGS", kRings)
      .value("CLOSING", kClosing)
      .value("SIGNALS", kSignals);
  py::class_<Wait>(module, "Wait")
      .READ_ONLY(Wait, phase)
      .READ_ONLY(Wait, order)
      .READ_ONLY(Wait, tag)
      .READ_ONLY(Wait, epoch)
      .READ_ONLY(Wait, waited_ns)
      .def_property_readonly("awaited", [](const Wait& self) { return ranks_in(self.awaited); });
  py::class_<Counters>(module, "Counters")
      .ARRAY(Counters, calls)
      .ARRAY(Counters, bytes_sent)
      .ARRAY(Counters, waited_ns);
  py::class_<Report>(module, "Report")
      .READ_ONLY(Report, rejection)
      .READ_ONLY(Report, heartbeat)
      .READ_ONLY(Report, timeout_ns)
      .READ_ONLY(Report, operation)
      .READ_ONLY(Report, failed_tag)
      .def("progress_records", &progress_records)
      .def("earliest_wait", &earliest_wait)
      .def("blame", &blame)
      .def("members", [](const Report& self) { return ranks_in(self.members); })
      .def("arriving_rows", [](const Report& self, int rank) { return self.arriving_rows[rank]; })
      .def("expert_counts",
           [](const Report& self, int count) {
             return std::vector<i64>(self.expert_counts, self.expert_counts + count);
           })
      .def("header", [](const Report& self, int rank) { return self.headers[rank]; })
      .def("reason", [](const Report& self, int rank) {
        return py::bytes(self.reasons[rank], strnlen(self.reasons[rank], kReasonBytes));
      });
}

void bind_arena(py::module_& module) {
  py::enum_<HandleKind>(module, "HandleKind")
      .value("IPC", kIpc)
      .value("FD", kDescriptor)
      .value("FABRIC", kFabric)
      .value("HOST", kHostDescriptor);
  py::enum_<OnMiss>(module, "OnMiss")
      .value("REFUSE", OnMiss::kRefuse)
      .value("CLAIM_OR_REFUSE", OnMiss::kClaimOrRefuse)
      .value("CLAIM_OR_SPILL", OnMiss::kClaimOrSpill);
  py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
      .def(py::init<int, u64, HandleKind>(), py::arg(), py::arg(), py::arg("kind") = kIpc)
      .def_property_readonly("bytes", &Arena::bytes)
      .def_property_readonly("room", &Arena::room)
      .def("take_spill", &Arena::take_spill);
  py::class_<Graph>(module, "Graph")
      .def(py::init<u64>())
      .def_property_readonly("id", &Graph::id)
      .def("is_alive", &Graph::is_alive);
  module.def("serve_this_thread", &Arena::serve_this_thread);
}

void bind_queues(py::module_& module) {
  py::class_<Kernel>(module, "Kernel").READ_ONLY(Kernel, max_shared_bytes);
  py::class_<Queue>(module, "Queue")
      .def("load", &Queue::load, WithoutGil())
      .def("never_unload", &Queue::never_unload)
      .def("set_kernels", &Queue::set_kernels)
      .def("exchange_headers", &exchange_headers, WithoutGil())
      .def("layout", &layout, WithoutGil())
      .def("read_maps", &read_maps, WithoutGil())
      .def("lend", &lend, WithoutGil())
      .def("place", &place, WithoutGil())
      .def("include", &Queue::include, WithoutGil())
      .def("include_replays_on", &Queue::include_replays_on, WithoutGil())
      .def("await_idle", &Queue::await_idle, WithoutGil())
      .def("await_request", &Queue::await_request, WithoutGil())
      .def("set_abort", &Queue::set_abort)
      .def_property_readonly("report", &Queue::report, py::return_value_policy::reference)
      .def("take_new_masks", &Queue::take_new_masks)
      .def("has_failed", &Queue::has_failed)
      .def("has_ended", &Queue::has_ended);
  bind_struct<MaskArgs>(module, "MaskArgs")
      .FIELD(MaskArgs, status)
      .FIELD(MaskArgs, drains)
      .FIELD(MaskArgs, rank)
      .FIELD(MaskArgs, is_masked)
      .FIELD(MaskArgs, restarts)
      .FIELD(MaskArgs, epoch)
      .FIELD(MaskArgs, recv_buffer_epoch);
  bind_struct<TopologyTable>(module, "TopologyTable")
      .ARRAY(TopologyTable, pe)
      .ARRAY(TopologyTable, node)
      .ARRAY(TopologyTable, local)
      .ARRAY(TopologyTable, place)
      .ARRAY(TopologyTable, gateway)
      .ARRAY(TopologyTable, channel)
      .ARRAY(TopologyTable, own_gateway)
      .ARRAY(TopologyTable, own_channel)
      .ARRAY(TopologyTable, first_member)
      .ARRAY(TopologyTable, members)
      .ARRAY(TopologyTable, neighbours)
      .ARRAY(TopologyTable, channel_sources);
  py::class_<Endpoint, Queue>(module, "Endpoint")
      .def(py::init<int, int, int, u64, std::shared_ptr<Arena>>())
      .def("allocate_region", &Endpoint::allocate_region)
      .def("adopt_regions", &Endpoint::adopt_regions, WithoutGil())
      .def("reset", &Endpoint::reset, WithoutGil())
      .def("counters", &Endpoint::counters, WithoutGil())
      .def("release", &Endpoint::release)
      .def("connect", &Endpoint::connect, WithoutGil())
      .def("add_recv_buffer", &Endpoint::add_recv_buffer)
      .def("drop_last_recv_buffer", &Endpoint::drop_last_recv_buffer)
      .def("unmap_last", &Endpoint::unmap_last, WithoutGil())
      .def("map", &Endpoint::map, WithoutGil())
      .def("launch_mask", &Endpoint::launch_mask, WithoutGil())
      .def("staging", &Endpoint::staging)
      .def("set_peers", &Endpoint::set_peers)
      .def("is_reachable", &Endpoint::is_reachable)
      .def("withdraw_idle_segments", &Endpoint::withdraw_idle_segments, WithoutGil())
      .def("unmap_segments", &Endpoint::unmap_segments, WithoutGil())
      .def("free_withdrawn_segments", &Endpoint::free_withdrawn_segments)
      .def_property_readonly("region_bytes", &Endpoint::region_bytes)
      .def_property_readonly("calls_in_place", &Endpoint::calls_in_place);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::object base = py::module_::import("deep_ep_reference").attr("EPError");
  py::register_exception<CudaError>(module, "CudaError", base);

  module.attr("MAX_PEERS") = kMaxPeers;
  module.attr("MAX_MEMBERS") = kMaxMembers;
  module.attr("MAX_RING_SLOTS") = kMaxRingSlots;
  module.attr("MAX_WORKER_WARPS") = kMaxWorkerWarps;
  module.attr("SITE_BITS") = kSiteBits;
  module.attr("GENERATION_BIT") = kGenerationBit;
  module.attr("RECV_SLOTS") = kRecvSlots;
  module.attr("HOOK_CELLS") = kHookCells;
  module.attr("NETWORK_PAGE_BYTES") = kNetworkPageBytes;
  module.attr("RDMA_THREADS") = kRdmaThreads;
  module.attr("CHUNK_FLAGS_BYTES") = sizeof(ChunkFlags);
  module.attr("MANIFEST_BYTES") = kManifestBytes;
  module.attr("REQUEST_BYTES") = kRequestBytes;
  module.attr("MAX_CHUNK_TOKENS") = kMaxChunkTokens;
  module.attr("MAX_CHUNK_SLOTS") = kMaxChunkSlots;
  module.attr("MAX_LINK_SLOTS") = kMaxLinkSlots;
  module.def("staging_offset", &staging_offset);
  module.def("kinds", &kinds);
  module.def("driver_version", &driver_version);
  module.def("device_uuid", &device_uuid);
  py::class_<Allocation>(module, "Allocation").def_readonly("handle", &Allocation::handle);
  module.def("trial_memory", &trial_memory);
  module.def("try_mapping", &try_mapping, WithoutGil());
  module.def("export_foreign", &export_foreign, WithoutGil());
  module.def("map_foreign", &map_foreign, WithoutGil());
  module.def("unmap_foreign", &unmap_foreign, WithoutGil());
  module.def("new_stream", &new_stream);
  module.def("link_to", &link_to);
  module.def("await_background_releases", &cu::await_background_releases, WithoutGil());
  module.def("prepare_for_exit", &cu::prepare_for_exit, WithoutGil());

  bind_arena(module);
  bind_dump_writer(module);
  bind_reports(module);
  bind_queues(module);
  bind_prepared_calls(module);
}

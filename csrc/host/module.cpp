// The Python bindings: deep_ep_fast.cuda._native. `_native.pyi` lists them with their types.
#include "binding.h"
#include "endpoint.h"
#include "exit.h"

using namespace deep_ep_fast;

namespace {

py::bytes to_bytes(const IpcHandle& handle) { return py::bytes(handle.bytes, sizeof(handle)); }

IpcHandle to_handle(const std::string& bytes) {
  IpcHandle handle{};
  bytes.copy(handle.bytes, sizeof(handle));
  return handle;
}

template <class Args>
auto bind_args(py::module_& module, const char* name, py::class_<Endpoint>& endpoint) {
  bind_launch<Args>(endpoint);
  return bind_struct<Args>(module, name);
}

void bind_kernel_arguments(py::module_& module, py::class_<Endpoint>& endpoint) {
  py::class_<Call>(module, "Call")
      .def(py::init([](const std::array<u32, kSignatureWords>& signature, u64 timeout_ns,
                       u64 question, u64 tag, bool syncs, bool is_low_latency, bool masks,
                       int operation) {
        Call call{{}, timeout_ns, question, tag, syncs, is_low_latency, masks, operation};
        std::copy(signature.begin(), signature.end(), call.signature);
        return call;
      }));
  bind_args<MoveArgs>(module, "MoveArgs", endpoint)
      .FIELD(MoveArgs, call)
      .FIELD(MoveArgs, send_index)
      .FIELD(MoveArgs, rank_prefix)
      .FIELD(MoveArgs, stamp)
      .ARRAY(MoveArgs, tokens)
      .ARRAY(MoveArgs, rows)
      .ARRAY(MoveArgs, field_bytes)
      .ARRAY(MoveArgs, biases)
      .FIELD(MoveArgs, orders)
      .FIELD(MoveArgs, is_by_slot)
      .FIELD(MoveArgs, order_width)
      .READ_ONLY(MoveArgs, in_arena)
      .FIELD(MoveArgs, num_tokens)
      .FIELD(MoveArgs, num_rows)
      .FIELD(MoveArgs, topk)
      .FIELD(MoveArgs, experts_per_rank)
      .FIELD(MoveArgs, ring_slots)
      .FIELD(MoveArgs, slot_rows)
      .FIELD(MoveArgs, buffer_bytes)
      .FIELD(MoveArgs, stream_warps)
      .FIELD(MoveArgs, part_bytes);
  bind_args<PlanArgs>(module, "PlanArgs", endpoint)
      .FIELD(PlanArgs, call)
      .FIELD(PlanArgs, is_token_in_rank)
      .FIELD(PlanArgs, slots_per_expert)
      .FIELD(PlanArgs, topk_idx)
      .FIELD(PlanArgs, send_index)
      .FIELD(PlanArgs, rank_prefix)
      .FIELD(PlanArgs, stamp)
      .FIELD(PlanArgs, num_tokens)
      .FIELD(PlanArgs, topk)
      .FIELD(PlanArgs, index_bytes)
      .FIELD(PlanArgs, num_experts)
      .FIELD(PlanArgs, fixed_rows)
      .FIELD(PlanArgs, refuses_repeats)
      .FIELD(PlanArgs, max_tokens)
      .FIELD(PlanArgs, most_tokens)
      .FIELD(PlanArgs, earlier_stamp);
  bind_args<LayoutArgs>(module, "LayoutArgs", endpoint)
      .FIELD(LayoutArgs, topk_idx)
      .FIELD(LayoutArgs, tokens_per_rank)
      .FIELD(LayoutArgs, slots_per_expert)
      .FIELD(LayoutArgs, is_token_in_rank)
      .FIELD(LayoutArgs, num_tokens)
      .FIELD(LayoutArgs, topk)
      .FIELD(LayoutArgs, num_experts);
  bind_args<AnnounceArgs>(module, "AnnounceArgs", endpoint)
      .FIELD(AnnounceArgs, call)
      .FIELD(AnnounceArgs, stamp)
      .FIELD(AnnounceArgs, ends_call)
      .def("tell", [](AnnounceArgs& args,
                      const std::string& note) { note.copy(args.reason, kReasonBytes - 1); })
      .def("leave", [](AnnounceArgs& args) { args.objection = kLeaving; })
      .def("refuse", [](AnnounceArgs& args, int error_class, const std::string& reason) {
        args.objection = kRefused;
        args.error_class = error_class;
        reason.copy(args.reason, kReasonBytes - 1);
      });
}

// All of a low-latency launch that is the same from call to call.
struct Exchange {
  Endpoint& endpoint;
  Kernel kernel;
  Grid grid;
  Call call;
  ExchangeShape shape;
};

void bind_exchange(py::module_& module) {
  bind_shape<ExchangeShape>(module, "ExchangeShape")
      .ARRAY(ExchangeShape, inboxes)
      .FIELD(ExchangeShape, routes_offset)
      .FIELD(ExchangeShape, rows_offset)
      .FIELD(ExchangeShape, counts_pitch)
      .FIELD(ExchangeShape, routes_pitch)
      .FIELD(ExchangeShape, rows_pitch)
      .FIELD(ExchangeShape, tile_words);
  py::class_<Exchange>(module, "Exchange")
      .def(py::init([](Endpoint& endpoint, const Kernel& kernel, const Call& call,
                       const ExchangeShape& shape, unsigned blocks, unsigned shared_bytes,
                       bool starts_early) {
             return Exchange{endpoint,
                             kernel,
                             {blocks, kExchangeThreads, shared_bytes, starts_early},
                             call,
                             shape};
           }),
           py::keep_alive<1, 2>())
      .def(
          "launch",
          [](const Exchange& self, u64 stream, bool sends, bool receives, i32 hook_cell, u64 tag,
             const CallTensors& tensors, const CallTallies& tallies) {
            auto args = low_latency_args<ExchangeArgs>(self.call, tag, tensors, tallies);
            args.sends = sends, args.receives = receives, args.hook_cell = hook_cell;
            args.shape = self.shape;
            return self.endpoint.launch_exchange(self.kernel, self.grid, args, stream);
          },
          WithoutGil())
      .def(
          "launch_slots",
          [](const Exchange& self, const SlotArgs& slots, u64 tag, u64 stream) {
            SlotExchangeArgs args{};
            args.call = self.call, args.call.tag = tag, args.shape = self.shape, args.slots = slots;
            args.x = slots.given[kRows], args.topk_idx = slots.given[kIds];
            args.counts = slots.summary.counts;
            args.num_tokens = slots.num_tokens, args.index_bytes = slots.index_bytes;
            args.sends = args.receives = true;
            self.endpoint.launch_exchange(self.kernel, self.grid, args, stream);
          },
          WithoutGil());
}

std::vector<int> ranks_in(u32 mask) {
  std::vector<int> ranks;
  for (; mask != 0; mask &= mask - 1) ranks.push_back(__builtin_ctz(mask));
  return ranks;
}

// Blocks that have nothing to send are a phase ahead of the others.
std::optional<EarliestWait> earliest_wait(const Report& report) {
  for (u32 phase = 0; phase < kNumPhases; ++phase) {
    const Wait wait = report.waits[phase];
    if (wait.awaited == 0) continue;
    return EarliestWait{Phase(phase),          0, wait.tag, wait.epoch, wait.waited_ns,
                        ranks_in(wait.awaited)};
  }
  return std::nullopt;
}

void bind_reports(py::module_& module) {
  py::enum_<Objection>(module, "Objection")
      .value("NONE", kNoObjection)
      .value("REFUSED", kRefused)
      .value("BAD_EXPERT_ID", kBadExpertId)
      .value("BAD_PLAN", kBadPlan)
      .value("MASKS_RANKS", kMasksRanks);
  py::enum_<FailureKind>(module, "FailureKind")
      .value("TIMED_OUT", kTimedOut)
      .value("INTERRUPTED", kInterrupted)
      .value("REJECTED", kRejected)
      .value("OVERRUN", kOverrun)
      .value("UNMAPPED", kUnmapped);
  py::class_<Header>(module, "Header")
      .ARRAY(Header, signature)
      .ARRAY(Header, details)
      .READ_ONLY(Header, stamp)
      .READ_ONLY(Header, objection)
      .READ_ONLY(Header, syncs)
      .READ_ONLY(Header, fixed_rows);
  py::enum_<Phase>(module, "Phase")
      .value("CREDITS", kCredits)
      .value("ARRIVALS", kArrivals)
      .value("HEADERS", kHeaders)
      .value("RINGS", kRings)
      .value("CLOSING", kClosing);
  py::class_<EarliestWait>(module, "Wait")
      .READ_ONLY(EarliestWait, phase)
      .READ_ONLY(EarliestWait, order)
      .READ_ONLY(EarliestWait, tag)
      .READ_ONLY(EarliestWait, epoch)
      .READ_ONLY(EarliestWait, waited_ns)
      .READ_ONLY(EarliestWait, awaited);
  bind_ledger<Ledger>(module, "Ledger");
  bind_report<Report>(module, "Report")
      .def("earliest_wait", &earliest_wait)
      .def("blame",
           [](const Report& self) {
             const u64 failure = read_fresh(self.failure);
             return std::pair{failure >> 32 & 0xff, ranks_in(failure)};
           })
      .def("members", [](const Report& self) { return ranks_in(self.members); });
}

void bind_arena(py::module_& module) {
  py::enum_<OnMiss>(module, "OnMiss")
      .value("REFUSE", OnMiss::kRefuse)
      .value("CLAIM_OR_REFUSE", OnMiss::kClaimOrRefuse)
      .value("CLAIM_OR_SPILL", OnMiss::kClaimOrSpill);
  py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
      .def(py::init<int, u64>())
      .def_property_readonly("bytes", &Arena::bytes)
      .def_property_readonly("room", &Arena::room);
  module.def("serve_this_thread", &Arena::serve_this_thread);
}

void bind_endpoint(py::class_<Endpoint>& endpoint) {
  endpoint.def(py::init<int, int, int, u64, std::shared_ptr<Arena>>())
      .def("allocate_region",
           [](Endpoint& self, u64 staging_bytes_per_peer) {
             return to_bytes(self.allocate_region(staging_bytes_per_peer));
           })
      .def(
          "connect",
          [](Endpoint& self, int peer, const std::string& region) {
            self.connect(peer, to_handle(region));
          },
          WithoutGil())
      .def("add_inbox",
           [](Endpoint& self, u64 bytes) -> py::object {
             const auto inbox = self.add_inbox(bytes);
             if (!inbox) return py::none();
             return py::make_tuple(inbox->first, to_bytes(inbox->second));
           })
      .def("drop_last_inbox", &Endpoint::drop_last_inbox)
      .def(
          "map",
          [](Endpoint& self, const std::string& memory) { return self.map(to_handle(memory)); },
          WithoutGil())
      .def(
          "launch_mask",
          [](Endpoint& self, const Kernel& kernel, u64 status, u32 to_mask, u32 to_unmask,
             const std::optional<std::pair<u64, u64>>& restart, u64 stream) {
            const auto [epoch, inbox_epoch] = restart.value_or(std::pair<u64, u64>{});
            self.launch_mask(
                kernel, {status, to_mask, to_unmask, restart.has_value(), 0, epoch, inbox_epoch},
                stream);
          },
          WithoutGil())
      .def("locate_rows", &Endpoint::locate_rows)
      .def("is_reachable", &Endpoint::is_reachable);
  bind_queue(endpoint);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::object base = py::module_::import("deep_ep_reference").attr("EPError");
  py::register_exception<CudaError>(module, "CudaError", base);

  module.attr("MAX_PEERS") = kMaxPeers;
  module.attr("MAX_RING_SLOTS") = kMaxRingSlots;
  module.attr("MAX_WORKER_WARPS") = kMaxWorkerWarps;
  module.attr("COUNTING_THREADS") = kCountingThreads;
  module.attr("SITE_BITS") = kSiteBits;
  module.attr("GENERATION_BIT") = kGenerationBit;
  module.attr("INBOX_SLOTS") = kInboxSlots;
  module.attr("HOOK_CELLS") = kHookCells;
  module.def("driver_version", &driver_version);
  module.def("device_uuid", &device_uuid);
  module.def("remove_on_clean_exit", &remove_on_clean_exit);
  module.def("link_to", &link_to);
  module.def("await_background_releases", &cu::await_background_releases, WithoutGil());

  py::class_<Kernel>(module, "Kernel").READ_ONLY(Kernel, max_shared_bytes);
  py::class_<Endpoint> endpoint(module, "Endpoint");
  bind_arena(module);
  bind_reports(module);
  bind_kernel_arguments(module, endpoint);
  bind_endpoint(endpoint);
  bind_exchange(module);
  bind_slots(module);
  bind_fabric(module);
}

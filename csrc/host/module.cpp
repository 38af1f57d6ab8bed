// The Python bindings: deep_ep_fast.cuda._native. `_native.pyi` lists them with their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>

#include "endpoint.h"
#include "exit.h"

namespace py = pybind11;
using namespace deep_ep_fast;

namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

#define FIELD(Struct, name) def_readwrite(#name, &Struct::name)
#define READ_ONLY(Struct, name) def_readonly(#name, &Struct::name)
#define ARRAY(Struct, name) \
  def_property(#name, array_getter(&Struct::name), array_setter(&Struct::name))

template <class Struct, class T, size_t N>
auto array_getter(T (Struct::*member)[N]) {
  return [member](const Struct& self) { return std::vector<T>(self.*member, self.*member + N); };
}

template <class Struct, class T, size_t N>
auto array_setter(T (Struct::*member)[N]) {
  return [member](Struct& self, const std::array<T, N>& values) {
    std::copy(values.begin(), values.end(), self.*member);
  };
}

py::bytes to_bytes(const IpcHandle& handle) { return py::bytes(handle.bytes, sizeof(handle)); }

IpcHandle to_handle(const std::string& bytes) {
  IpcHandle handle{};
  bytes.copy(handle.bytes, sizeof(handle));
  return handle;
}

template <class Args>
auto bind_args(py::module_& module, const char* name, py::class_<Endpoint>& endpoint) {
  auto binding = py::class_<Args>(module, name).def(py::init([] { return Args{}; }));
  endpoint.def(
      "launch",
      [](Endpoint& self, const Kernel& kernel, Args& args, unsigned blocks, unsigned threads,
         unsigned shared_bytes, u64 work_stream) {
        self.launch(kernel, {blocks, threads, shared_bytes}, &args, work_stream);
      },
      WithoutGil());
  return binding;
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
      .FIELD(PlanArgs, fixed_rows);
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
  py::class_<ExchangeShape>(module, "ExchangeShape")
      .def(py::init([](const std::vector<u64>& inboxes, const std::array<u64, 7>& plan, int element,
                       int cast) {
        ExchangeShape shape{};
        std::copy_n(inboxes.begin(), std::min<size_t>(inboxes.size(), kMaxPeers), shape.inboxes);
        shape.plan = {plan[0], plan[1], plan[2], plan[3], plan[4], plan[5], plan[6]};
        shape.element = static_cast<ElementType>(element);
        shape.cast = static_cast<Cast>(cast);
        return shape;
      }))
      .FIELD(ExchangeShape, slot_bytes)
      .FIELD(ExchangeShape, routes_offset)
      .FIELD(ExchangeShape, rows_offset)
      .FIELD(ExchangeShape, counts_pitch)
      .FIELD(ExchangeShape, routes_pitch)
      .FIELD(ExchangeShape, rows_pitch)
      .FIELD(ExchangeShape, row_bytes)
      .FIELD(ExchangeShape, row_stride)
      .FIELD(ExchangeShape, scale_words)
      .FIELD(ExchangeShape, max_tokens)
      .FIELD(ExchangeShape, hidden)
      .FIELD(ExchangeShape, topk)
      .FIELD(ExchangeShape, experts_per_rank)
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
             const std::array<u64, 9>& tensors, const std::optional<std::array<i64, 6>>& given) {
            const auto tallies = given.value_or(std::array<i64, 6>{});
            const auto [x, topk_idx, topk_weights, plan, result, scales, counts, num_tokens,
                        index_bytes] = tensors;
            const auto tally = [&](int first) {
              return Tally{u64(tallies[first]), tallies[first + 1], i32(tallies[first + 2])};
            };
            Call call = self.call;
            call.tag = tag;
            return self.endpoint.launch_exchange(self.kernel, self.grid,
                                                 {call,
                                                  x,
                                                  topk_idx,
                                                  topk_weights,
                                                  plan,
                                                  result,
                                                  scales,
                                                  counts,
                                                  tally(0),
                                                  tally(3),
                                                  u32(num_tokens),
                                                  u32(index_bytes),
                                                  sends,
                                                  receives,
                                                  hook_cell,
                                                  false,
                                                  {},
                                                  self.shape},
                                                 stream);
          },
          WithoutGil());
}

void bind_report(py::module_& module) {
  py::enum_<Objection>(module, "Objection")
      .value("NONE", kNoObjection)
      .value("REFUSED", kRefused)
      .value("BAD_EXPERT_ID", kBadExpertId)
      .value("BAD_PLAN", kBadPlan);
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
  py::class_<Wait>(module, "Wait")
      .READ_ONLY(Wait, tag)
      .READ_ONLY(Wait, epoch)
      .READ_ONLY(Wait, waited_ns)
      .READ_ONLY(Wait, awaited);
  py::class_<Ledger>(module, "Ledger")
      .ARRAY(Ledger, calls)
      .ARRAY(Ledger, bytes_sent)
      .ARRAY(Ledger, waited_ns);
  py::class_<Report>(module, "Report")
      .def_property_readonly(
          "failure",
          [](const Report& self) { return __atomic_load_n(&self.failure, __ATOMIC_ACQUIRE); })
      .READ_ONLY(Report, rejection)
      .READ_ONLY(Report, heartbeat)
      .READ_ONLY(Report, timeout_ns)
      .READ_ONLY(Report, operation)
      .READ_ONLY(Report, failed_tag)
      .READ_ONLY(Report, members)
      .def("wait", [](const Report& self, Phase phase) { return self.waits[phase]; })
      .def("marks",
           [](const Report& self) {
             std::vector<std::tuple<u64, u64, bool, bool>> marks;
             for (const auto [tag, progress] : self.marks) {
               if (tag == 0) continue;
               marks.emplace_back(tag, progress >> 2, progress & kLowLatencyMark,
                                  progress & kFinishedMark);
             }
             return marks;
           })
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
      .def("load", &Endpoint::load, WithoutGil())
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
      .def("reset", &Endpoint::reset, WithoutGil())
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
      .def("include_replays_on", &Endpoint::include_replays_on, WithoutGil())
      .def("locate_rows", &Endpoint::locate_rows)
      .def("is_reachable", &Endpoint::is_reachable)
      .def("await_answer", &Endpoint::await_answer, WithoutGil())
      .def("await_idle", &Endpoint::await_idle, WithoutGil())
      .def("set_abort", &Endpoint::set_abort)
      .def_property_readonly("report", &Endpoint::report, py::return_value_policy::reference)
      .def("take_silenced", &Endpoint::take_silenced)
      .def("ledger", &Endpoint::ledger, WithoutGil())
      .def("has_failed", &Endpoint::has_failed)
      .def("release", &Endpoint::release);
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
  bind_report(module);
  bind_kernel_arguments(module, endpoint);
  bind_endpoint(endpoint);
  bind_exchange(module);
}

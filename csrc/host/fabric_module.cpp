// The bindings for groups that span nodes.
#include "binding.h"
#include "fabric_endpoint.h"

namespace deep_ep_fast {
namespace {

using ChunkFields = std::tuple<u32, u32, std::vector<u32>, u64, u64, u64, u64, u64>;

// All of a low-latency launch that is the same from call to call.
struct Decode {
  FabricEndpoint& endpoint;
  DecodeKernels kernels;
  Call call;
  DecodeShape shape;
};

std::optional<EarliestWait> earliest_wait(const FabricReport& report) {
  std::optional<EarliestWait> earliest;
  for (const FabricWait& wait : report.waits) {
    if (!read_fresh(wait.is_open)) continue;
    const std::pair place{Phase(wait.phase), wait.order};
    if (!earliest || place < std::pair{earliest->phase, earliest->order}) {
      earliest = {place.first, wait.order, wait.tag, wait.epoch, wait.waited_ns, {}};
    }
    if (place != std::pair{earliest->phase, earliest->order}) continue;
    std::copy_if(wait.awaited, std::end(wait.awaited), std::back_inserter(earliest->awaited),
                 [](int rank) { return rank >= 0; });
  }
  return earliest;
}

void bind_structs(py::module_& module) {
  bind_struct<Window>(module, "Window").FIELD(Window, own).ARRAY(Window, mates);
  bind_struct<Atlas>(module, "Atlas")
      .ARRAY(Atlas, pe)
      .ARRAY(Atlas, node)
      .ARRAY(Atlas, local)
      .ARRAY(Atlas, mate)
      .ARRAY(Atlas, remote)
      .ARRAY(Atlas, gateway)
      .ARRAY(Atlas, berth)
      .ARRAY(Atlas, own_gateway)
      .ARRAY(Atlas, own_berth)
      .ARRAY(Atlas, first_member)
      .ARRAY(Atlas, members)
      .ARRAY(Atlas, guests);
  bind_struct<Fabric>(module, "Fabric")
      .FIELD(Fabric, window)
      .FIELD(Fabric, transport)
      .FIELD(Fabric, greetings_offset)
      .FIELD(Fabric, greeting_bytes)
      .FIELD(Fabric, staging_offset)
      .FIELD(Fabric, rank)
      .FIELD(Fabric, num_ranks)
      .FIELD(Fabric, num_nodes)
      .FIELD(Fabric, num_mates)
      .FIELD(Fabric, num_berths);
  bind_struct<FabricLayoutArgs>(module, "FabricLayoutArgs")
      .FIELD(FabricLayoutArgs, layout)
      .FIELD(FabricLayoutArgs, tokens_per_node)
      .FIELD(FabricLayoutArgs, index_bytes);
  py::class_<FabricMoveArgs>(module, "FabricMoveArgs")
      .def(py::init([](const MoveArgs& move, const ChunkFields& chunks, bool is_gather) {
        const auto [tokens, slots, lags, rows, outbox, landing, landing_offset, sums_offset] =
            chunks;
        ChunkLayout layout{tokens, slots, {}, rows, outbox, landing, landing_offset, sums_offset};
        std::copy_n(lags.begin(), std::min<size_t>(lags.size(), kMaxStages), layout.lags);
        return FabricMoveArgs{move, layout, is_gather};
      }));
  bind_shape<DecodeShape>(module, "DecodeShape")
      .FIELD(DecodeShape, window)
      .FIELD(DecodeShape, part_bytes)
      .FIELD(DecodeShape, scratch_offset)
      .FIELD(DecodeShape, max_rows);
  bind_ledger<FabricLedger>(module, "FabricLedger");
  bind_report<FabricReport>(module, "FabricReport")
      .def("earliest_wait", &earliest_wait)
      .def("blame",
           [](const FabricReport& self) {
             const u64 failure = read_fresh(self.failure);
             return std::pair{failure >> 16 & 0xffff, std::vector{failure & 0xffff}};
           })
      .def("members", [](const FabricReport& self) {
        std::vector<int> members;
        for (int rank = 0; rank < kMaxRanks; ++rank) {
          if (self.is_member[rank]) members.push_back(rank);
        }
        return members;
      });
}

void bind_decode(py::module_& module) {
  py::class_<Decode>(module, "Decode")
      .def(py::init([](FabricEndpoint& endpoint,
                       const std::array<std::tuple<Kernel, unsigned, unsigned>, 6>& launches,
                       const Call& call, const DecodeShape& shape) {
             DecodeKernels kernels;
             for (size_t i = 0; i < kernels.size(); ++i) {
               const auto& [kernel, blocks, threads] = launches[i];
               kernels[i] = {kernel, {blocks, threads, 0}};
             }
             return Decode{endpoint, kernels, call, shape};
           }),
           py::keep_alive<1, 2>())
      .def(
          "launch",
          [](const Decode& self, u64 stream, bool sends, bool receives, i32 hook_cell, u64 tag,
             const CallTensors& tensors, const CallTallies& tallies) {
            auto args = low_latency_args<DecodeArgs>(self.call, tag, tensors, tallies);
            args.hook_cell = sends && receives ? -1 : hook_cell;
            args.shape = self.shape;
            return self.endpoint.launch_decode(self.kernels, sends, receives, args, stream);
          },
          WithoutGil());
}

}  // namespace

void bind_fabric(py::module_& module) {
  module.attr("FABRIC_THREADS") = kFabricThreads;
  module.attr("FABRIC_CONTROL_BYTES") = sizeof(FabricControl);
  module.attr("GREETING_BANKS") = kGreetingBanks;
  module.attr("GREETING_HEAD_BYTES") = kGreetingHeadBytes;
  module.attr("REASON_BYTES") = kReasonBytes;
  module.attr("MANIFEST_BYTES") = kManifestBytes;
  module.attr("REQUEST_BYTES") = kRequestBytes;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_CHUNK_TOKENS") = kMaxChunkTokens;
  module.attr("MAX_CHUNK_SLOTS") = kMaxChunkSlots;
  module.attr("MAX_LINK_SLOTS") = kMaxLinkSlots;
  module.attr("MAX_GENERATIONS") = kMaxGenerations;
  bind_structs(module);

  py::class_<FabricEndpoint> endpoint(module, "FabricEndpoint");
  endpoint.def(py::init<int, u64>())
      .def("attach", &FabricEndpoint::attach, WithoutGil())
      .def(
          "launch_mask",
          [](FabricEndpoint& self, const Kernel& kernel, u64 status, int rank, bool is_masked,
             bool restarts, u64 stream) {
            self.launch_mask(kernel, {status, rank, is_masked, restarts, 0}, stream);
          },
          WithoutGil());
  bind_queue(endpoint);
  bind_launch<FabricMoveArgs>(endpoint);
  bind_launch<PlanArgs>(endpoint);
  bind_launch<FabricLayoutArgs>(endpoint);
  bind_launch<AnnounceArgs>(endpoint);
  bind_decode(module);
}

}  // namespace deep_ep_fast

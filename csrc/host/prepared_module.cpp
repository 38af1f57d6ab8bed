// The bindings of the prepared calls.
#include "binding.h"
#include "prepared.h"
#include "tensors.h"

namespace deep_ep_fast {
namespace {

void launch_padded(const DecodeCall& prepared, u64 stream, u64 tag, bool sends, bool receives,
                   i32 hook_cell, const Fields& given, const Fields& results,
                   const StatsVector& received, const StatsVector& waited, u32 num_tokens,
                   u32 index_bytes, u64 row_scales, const std::optional<RowSignals>& signals) {
  Batch batch(prepared.queue, stream, Replays::kLeftToCaller);
  prepared.launch_padded(
      batch, {tag, sends, receives, hook_cell, given, results, received, waited, num_tokens,
              index_bytes, row_scales, signals.value_or(RowSignals{})});
}

void launch_decode(const DecodeCall& prepared, u64 stream, u64 tag, const Routes& routes,
                   const Fields& given, const Fields& results, const Fields& biases,
                   const StatsVector& stats) {
  Batch batch(prepared.queue, stream, Replays::kLeftToCaller);
  prepared.launch(batch, tag, routes, given, results, biases, stats);
}

void bind_structs(py::module_& module) {
  py::enum_<ElementType>(module, "ElementType");
  py::enum_<Cast>(module, "Cast");
  bind_struct<Call>(module, "Call")
      .ARRAY(Call, signature)
      .FIELD(Call, timeout_ns)
      .FIELD(Call, is_low_latency)
      .FIELD(Call, masks)
      .FIELD(Call, operation);
  bind_struct<ElasticArgs>(module, "ElasticArgs")
      .FIELD(ElasticArgs, element)
      .FIELD(ElasticArgs, token_meta_words)
      .FIELD(ElasticArgs, topk)
      .FIELD(ElasticArgs, index_bytes)
      .FIELD(ElasticArgs, experts_per_rank)
      .FIELD(ElasticArgs, max_tokens)
      .FIELD(ElasticArgs, num_rows)
      .FIELD(ElasticArgs, alignment)
      .FIELD(ElasticArgs, row_bytes)
      .FIELD(ElasticArgs, num_scales)
      .FIELD(ElasticArgs, scale_bytes)
      .FIELD(ElasticArgs, scales_pitch)
      .FIELD(ElasticArgs, num_rank_sums)
      .FIELD(ElasticArgs, is_expanded)
      .FIELD(ElasticArgs, heeds_nodes)
      .FIELD(ElasticArgs, zeroes_gaps)
      .FIELD(ElasticArgs, returns_each_slot)
      .FIELD(ElasticArgs, may_be_decoded);
  bind_struct<ExchangeArgs>(module, "ExchangeArgs")
      .FIELD(ExchangeArgs, call)
      .FIELD(ExchangeArgs, sums_by_node)
      .FIELD(ExchangeArgs, hidden)
      .FIELD(ExchangeArgs, cast)
      .FIELD(ExchangeArgs, is_fp4)
      .FIELD(ExchangeArgs, layout)
      .FIELD(ExchangeArgs, plan)
      .ARRAY(ExchangeArgs, recv_buffers);
  bind_struct<ChunkLayout>(module, "ChunkLayout")
      .ARRAY(ChunkLayout, lags)
      .FIELD(ChunkLayout, tokens)
      .FIELD(ChunkLayout, slots)
      .FIELD(ChunkLayout, rows_bytes)
      .FIELD(ChunkLayout, send_buffer_bytes)
      .FIELD(ChunkLayout, recv_buffer_bytes)
      .FIELD(ChunkLayout, recv_buffer_offset)
      .FIELD(ChunkLayout, sums_offset);
}

}  // namespace

void bind_prepared_calls(py::module_& module) {
  bind_structs(module);
  module.attr("ELASTIC_THREADS") = kElasticThreads;
  py::class_<Constants>(module, "Constants")
      .def(py::init<ElasticArgs, Constants::Parts, u32, bool>());
  py::class_<MoveShape>(module, "MoveShape")
      .def(py::init<std::string, bool, bool, MoveGrid, MoveGrid, MoveGrid, ChunkLayout>());
  py::class_<DecodeCall>(module, "DecodeCall")
      .def(py::init<Queue&, Constants, ExchangeArgs, bool, u32, bool>(), py::keep_alive<1, 2>())
      .def("launch_padded", &launch_padded, WithoutGil())
      .def("launch", &launch_decode, WithoutGil());
  py::class_<ThroughputCall>(module, "ThroughputCall")
      .def(py::init<Endpoint&, Call, Constants, std::array<u32, kNumFields>, MoveShape, u32, u32,
                    std::optional<DecodeCall>>(),
           py::keep_alive<1, 2>())
      .def("sent_words", &ThroughputCall::sent_words)
      .def("return_scratch_bytes", &ThroughputCall::return_scratch_bytes)
      .def("plan", &ThroughputCall::plan, WithoutGil())
      .def("dispatch", &ThroughputCall::dispatch, WithoutGil())
      .def("combine", &ThroughputCall::combine, WithoutGil())
      .def("return_rows", &ThroughputCall::return_rows, WithoutGil())
      .def("sum_later", &ThroughputCall::sum_later, WithoutGil());
}

}  // namespace deep_ep_fast

// The bindings of the prepared calls, and the two kinds that are a single step: a low-latency call
// within a node, and one between nodes.
#include "binding.h"
#include "endpoint.h"
#include "tensors.h"
#include "work.h"

namespace deep_ep_fast {
namespace {

// Python passes a struct of plain numbers as a tuple, which converts faster than an object.
template <class Struct, class Word = u64>
using Words = std::array<Word, sizeof(Struct) / sizeof(Word)>;

template <class Struct, class Word, size_t N>
Struct as(const std::array<Word, N>& words) {
  static_assert(sizeof(Struct) == sizeof(words));
  Struct value;
  std::memcpy(&value, words.data(), sizeof(value));
  return value;
}

using Grids = std::array<Words<MoveGrid, u32>, 3>;
using Chunks = std::tuple<u32, u32, std::vector<u32>, u64, u64, u64, u64, u64>;

void bind_throughput(py::module_& module) {
  py::class_<ThroughputCall>(module, "ThroughputCall")
      .def(py::init([](Queue& queue, const Call& call, const Constants& constants,
                       const std::array<u32, kNumFields>& field_bytes, const std::string& kernel,
                       bool pulls, const Grids& grids, const std::optional<Chunks>& chunks,
                       u32 local_blocks, u32 buffer_bytes) {
             MoveShape shape{kernel,
                             kernel != "scatter",
                             pulls,
                             as<MoveGrid>(grids[0]),
                             as<MoveGrid>(grids[1]),
                             as<MoveGrid>(grids[2]),
                             {}};
             if (chunks) {
               const auto& [tokens, slots, lags, rows, sent, received, offset, sums] = *chunks;
               shape.chunks = {tokens, slots, {}, rows, sent, received, offset, sums};
               std::copy_n(lags.begin(), std::min<size_t>(lags.size(), kMaxStages),
                           shape.chunks.lags);
             }
             return ThroughputCall(queue, call, constants, field_bytes, shape, local_blocks,
                                   buffer_bytes);
           }),
           py::keep_alive<1, 2>())
      .def("sent_words", &ThroughputCall::sent_words)
      .def("return_scratch_bytes", &ThroughputCall::return_scratch_bytes)
      .def("plan", &ThroughputCall::plan, WithoutGil())
      .def("dispatch", &ThroughputCall::dispatch, WithoutGil())
      .def("combine", &ThroughputCall::combine, WithoutGil())
      .def("return_rows", &ThroughputCall::return_rows, WithoutGil());
}

// The tensors of a low-latency call, in the order in which its `launch` takes them.
struct LowLatencyTensors {
  const Fields &given, &results;  // The results are rows, scales, counts and the plan.
  const StatsVector &received, &waited;
  u32 num_tokens, index_bytes;

  template <class Args>
  Args for_kernel(const Batch& batch, const Call& call, u64 tag) const {
    Args args{};
    args.call = call, args.call.tag = tag, args.is_captured = batch.is_captured();
    args.x = given[kRows], args.topk_idx = given[kIds], args.topk_weights = given[kWeights];
    args.result = results[0], args.scales = results[1], args.counts = results[2];
    args.plan = results[3], args.received = received, args.waited = waited;
    args.num_tokens = num_tokens, args.index_bytes = index_bytes;
    return args;
  }
};

template <class Prepared>
void launch(const Prepared& prepared, u64 stream, u64 tag, bool sends, bool receives, i32 hook_cell,
            const Fields& given, const Fields& results, const StatsVector& received,
            const StatsVector& waited, u32 num_tokens, u32 index_bytes) {
  Batch batch(prepared.queue, stream, Replays::kLeftToCaller);
  prepared.launch(batch, tag, sends, receives, hook_cell,
                  {given, results, received, waited, num_tokens, index_bytes});
}

// Within a node, a call is one kernel. With a hook it is launched twice: to send, and to receive.
struct DecodeCall {
  Queue& queue;
  std::string kernel;
  Grid grid;
  Call call;
  ExchangeShape shape;
  std::optional<Constants> constants;  // Only for an ElasticBuffer.

  void launch(Batch& batch, u64 tag, bool sends, bool receives, i32 hook_cell,
              const LowLatencyTensors& tensors) const {
    auto args = tensors.for_kernel<ExchangeArgs>(batch, call, tag);
    args.sends = sends, args.receives = receives, args.hook_cell = hook_cell;
    launch_on(batch, args);
  }

  void launch_elastic(u64 stream, u64 tag, const Routes& routes, const Fields& given,
                      const Fields& results, const Fields& biases, const StatsVector& stats) const {
    Batch batch(queue, stream, Replays::kLeftToCaller);
    ElasticExchangeArgs args{};
    ElasticArgs& local = args.slots = constants->for_call(routes, given, results);
    local.biases[0] = biases[0], local.biases[1] = biases[1], local.received = stats;
    args.call = call, args.call.tag = tag, args.is_captured = batch.is_captured();
    args.x = given[kRows], args.topk_idx = given[kIds];
    args.counts = kernel == "decode_dispatch" ? local.summary.counts : 0;
    args.num_tokens = local.num_tokens, args.index_bytes = local.index_bytes;
    args.sends = args.receives = true;
    launch_on(batch, args);
  }

  void launch_on(Batch& batch, ExchangeArgs& args) const {
    args.shape = shape;
    args.work = deal_work(args, queue.num_ranks(), grid.blocks);
    batch.launch(kernel, grid, &args);
  }
};

// Between nodes, three kernels send and three receive.
struct RdmaDecodeCall {
  Queue& queue;
  std::array<std::tuple<std::string, unsigned, unsigned>, 6> kernels;  // With blocks and threads.
  Call call;
  DecodeShape shape;

  void launch(Batch& batch, u64 tag, bool sends, bool receives, i32 hook_cell,
              const LowLatencyTensors& tensors) const {
    auto args = tensors.for_kernel<DecodeArgs>(batch, call, tag);
    args.hook_cell = sends && receives ? -1 : hook_cell;
    args.shape = shape;
    for (int i = sends ? 0 : 3; i < (receives ? 6 : 3); ++i) {
      const auto& [kernel, blocks, threads] = kernels[i];
      batch.launch(kernel, {blocks, threads, 0}, &args);
    }
  }
};

// What the shapes of both kinds of low-latency call have in common.
template <class Shape>
auto bind_shape(py::module_& module, const char* name) {
  return py::class_<Shape>(module, name)
      .def(py::init([](const Words<PlanLayout>& plan, int element, int cast) {
        Shape shape{};
        shape.plan = as<PlanLayout>(plan);
        shape.element = ElementType(element), shape.cast = Cast(cast);
        return shape;
      }))
      .FIELD(Shape, slot_bytes)
      .FIELD(Shape, row_bytes)
      .FIELD(Shape, row_stride)
      .FIELD(Shape, scale_words)
      .FIELD(Shape, max_tokens)
      .FIELD(Shape, hidden)
      .FIELD(Shape, topk)
      .FIELD(Shape, experts_per_rank);
}

void bind_decode(py::module_& module) {
  bind_shape<ExchangeShape>(module, "ExchangeShape")
      .ARRAY(ExchangeShape, recv_buffers)
      .FIELD(ExchangeShape, routes_offset)
      .FIELD(ExchangeShape, rows_offset)
      .FIELD(ExchangeShape, counts_pitch)
      .FIELD(ExchangeShape, routes_pitch)
      .FIELD(ExchangeShape, rows_pitch)
      .FIELD(ExchangeShape, tile_words);
  bind_shape<DecodeShape>(module, "DecodeShape")
      .FIELD(DecodeShape, window)
      .FIELD(DecodeShape, part_bytes)
      .FIELD(DecodeShape, scratch_offset)
      .FIELD(DecodeShape, max_rows);
  py::class_<DecodeCall>(module, "DecodeCall")
      .def(py::init([](Queue& queue, const std::string& kernel, unsigned blocks,
                       unsigned shared_bytes, bool programmatic_launch, const Call& call,
                       const ExchangeShape& shape, const std::optional<Constants>& constants) {
             const Grid grid{blocks, kExchangeThreads, shared_bytes, programmatic_launch};
             return DecodeCall{queue, kernel, grid, call, shape, constants};
           }),
           py::keep_alive<1, 2>())
      .def("launch", &launch<DecodeCall>, WithoutGil())
      .def("launch_elastic", &DecodeCall::launch_elastic, WithoutGil());
  py::class_<RdmaDecodeCall>(module, "RdmaDecodeCall")
      .def(py::init<Queue&, decltype(RdmaDecodeCall::kernels), Call, DecodeShape>(),
           py::keep_alive<1, 2>())
      .def("launch", &launch<RdmaDecodeCall>, WithoutGil());
}

}  // namespace

void bind_prepared_calls(py::module_& module) {
  module.attr("ELASTIC_THREADS") = kElasticThreads;
  py::class_<Call>(module, "Call")
      .def(py::init([](const std::array<u32, kSignatureWords>& signature, u64 timeout_ns,
                       bool is_low_latency, bool masks, int operation) {
        Call call{{}, timeout_ns, 0, 0, false, is_low_latency, masks, operation};
        std::copy(signature.begin(), signature.end(), call.signature);
        return call;
      }));
  bind_struct<ElasticArgs>(module, "ElasticArgs")
      .def("set_element",
           [](ElasticArgs& args, int element) { args.element = ElementType(element); })
      .FIELD(ElasticArgs, token_meta_words)
      .FIELD(ElasticArgs, topk)
      .FIELD(ElasticArgs, index_bytes)
      .FIELD(ElasticArgs, experts_per_rank)
      .FIELD(ElasticArgs, alignment)
      .FIELD(ElasticArgs, row_bytes)
      .FIELD(ElasticArgs, num_scales)
      .FIELD(ElasticArgs, scale_bytes)
      .FIELD(ElasticArgs, scales_pitch)
      .FIELD(ElasticArgs, num_rank_sums)
      .FIELD(ElasticArgs, is_expanded)
      .FIELD(ElasticArgs, heeds_nodes)
      .FIELD(ElasticArgs, zeroes_gaps)
      .FIELD(ElasticArgs, returns_rows)
      .FIELD(ElasticArgs, returns_each_slot);
  py::class_<Constants>(module, "Constants")
      .def(py::init<ElasticArgs, decltype(Constants::parts)>());
  bind_throughput(module);
  bind_decode(module);
}

}  // namespace deep_ep_fast

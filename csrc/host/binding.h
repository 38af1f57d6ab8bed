// What the bindings of both kinds of endpoint share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "queue.h"

namespace deep_ep_fast {

namespace py = pybind11;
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
  return [member](Struct& self, const std::vector<T>& values) {
    if (values.size() > N) throw py::value_error("too many values");
    std::copy(values.begin(), values.end(), self.*member);
  };
}

template <class Struct>
auto bind_struct(py::module_& module, const char* name) {
  return py::class_<Struct>(module, name).def(py::init([] { return Struct{}; }));
}

template <class Args, class Endpoint>
void bind_launch(py::class_<Endpoint>& endpoint) {
  endpoint.def(
      "launch",
      [](Endpoint& self, const Kernel& kernel, Args& args, unsigned blocks, unsigned threads,
         unsigned shared_bytes, u64 work_stream) {
        self.launch(kernel, {blocks, threads, shared_bytes}, &args, work_stream);
      },
      WithoutGil());
}

template <class Endpoint>
void bind_queue(py::class_<Endpoint>& endpoint) {
  endpoint.def("load", &Endpoint::load, WithoutGil())
      .def("never_unload", &Endpoint::never_unload)
      .def("reset", &Endpoint::reset, WithoutGil())
      .def(
          "launch_local",
          [](Endpoint& self, const Kernel& kernel, SlotArgs& args, unsigned blocks,
             unsigned shared_bytes, u64 stream) {
            self.launch_local(kernel, {blocks, kSlotThreads, shared_bytes}, args, stream);
          },
          WithoutGil())
      .def("join", &Endpoint::join, WithoutGil())
      .def("include_replays_on", &Endpoint::include_replays_on, WithoutGil())
      .def("await_answer", &Endpoint::await_answer, WithoutGil())
      .def("await_idle", &Endpoint::await_idle, WithoutGil())
      .def("set_abort", &Endpoint::set_abort)
      .def_property_readonly("report", &Endpoint::report, py::return_value_policy::reference)
      .def_property_readonly("generation", &Endpoint::generation)
      .def("take_silenced", &Endpoint::take_silenced)
      .def("ledger", &Endpoint::ledger, WithoutGil())
      .def("has_failed", &Endpoint::has_failed)
      .def("has_ended", &Endpoint::has_ended)
      .def("release", &Endpoint::release);
}

template <class Ledger>
void bind_ledger(py::module_& module, const char* name) {
  py::class_<Ledger>(module, name)
      .ARRAY(Ledger, calls)
      .ARRAY(Ledger, bytes_sent)
      .ARRAY(Ledger, waited_ns);
}

// What both kinds of report say of a rank's earliest long wait.
struct EarliestWait {
  Phase phase;
  u32 order;
  u64 tag, epoch, waited_ns;
  std::vector<int> awaited;
};

template <class Report>
auto bind_report(py::module_& module, const char* name) {
  return py::class_<Report>(module, name)
      .def_property_readonly("failure", [](const Report& self) { return read_fresh(self.failure); })
      .READ_ONLY(Report, rejection)
      .READ_ONLY(Report, heartbeat)
      .READ_ONLY(Report, timeout_ns)
      .READ_ONLY(Report, operation)
      .READ_ONLY(Report, failed_tag)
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

// The tensors of a low-latency call, and the address, stride and element size of its two tallies.
using CallTensors = std::array<u64, 9>;
using CallTallies = std::optional<std::array<i64, 6>>;

template <class Args>
Args low_latency_args(const Call& call, u64 tag, const CallTensors& tensors,
                      const CallTallies& given) {
  const auto [x, topk_idx, topk_weights, plan, result, scales, counts, num_tokens, index_bytes] =
      tensors;
  const auto tallies = given.value_or(std::array<i64, 6>{});
  Args args{};
  args.call = call, args.call.tag = tag;
  args.x = x, args.topk_idx = topk_idx, args.topk_weights = topk_weights, args.plan = plan;
  args.result = result, args.scales = scales, args.counts = counts;
  args.received = {u64(tallies[0]), tallies[1], i32(tallies[2])};
  args.waited = {u64(tallies[3]), tallies[4], i32(tallies[5])};
  args.num_tokens = num_tokens, args.index_bytes = index_bytes;
  return args;
}

// What the shapes of both kinds of low-latency call have in common.
template <class Shape>
auto bind_shape(py::module_& module, const char* name) {
  return py::class_<Shape>(module, name)
      .def(py::init([](const std::array<u64, 7>& plan, int element, int cast) {
        Shape shape{};
        shape.plan = {plan[0], plan[1], plan[2], plan[3], plan[4], plan[5], plan[6]};
        shape.element = static_cast<ElementType>(element);
        shape.cast = static_cast<Cast>(cast);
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

void bind_fabric(py::module_& module);
void bind_slots(py::module_& module);

}  // namespace deep_ep_fast

// The bindings for an ElasticBuffer's kernel arguments.
#include "binding.h"

namespace deep_ep_fast {
namespace {

// For a struct that holds nothing but addresses.
template <class Tensors>
auto address_setter(Tensors SlotArgs::* member) {
  return [member](SlotArgs& args, const std::array<u64, sizeof(Tensors) / sizeof(u64)>& addresses) {
    std::memcpy(&(args.*member), addresses.data(), sizeof(Tensors));
  };
}

}  // namespace

void bind_slots(py::module_& module) {
  module.attr("SLOT_THREADS") = kSlotThreads;
  module.attr("SCRATCH_HEAD_WORDS") = sizeof(DispatchScratch) / sizeof(u32);
  bind_struct<SlotArgs>(module, "SlotArgs")
      .def("set_routes", address_setter(&SlotArgs::routes))
      .def("set_summary", address_setter(&SlotArgs::summary))
      .def("set_tally", [](SlotArgs& args, u64 address, i64 stride,
                           i32 element_bytes) { args.received = {address, stride, element_bytes}; })
      .def("set_element", [](SlotArgs& args, int element) { args.element = ElementType(element); })
      .ARRAY(SlotArgs, given)
      .ARRAY(SlotArgs, results)
      .ARRAY(SlotArgs, biases)
      .FIELD(SlotArgs, notes)
      .FIELD(SlotArgs, scratch)
      .FIELD(SlotArgs, note_words)
      .FIELD(SlotArgs, num_tokens)
      .FIELD(SlotArgs, max_tokens)
      .FIELD(SlotArgs, topk)
      .FIELD(SlotArgs, index_bytes)
      .FIELD(SlotArgs, experts_per_rank)
      .FIELD(SlotArgs, alignment)
      .FIELD(SlotArgs, num_compact)
      .FIELD(SlotArgs, num_rows)
      .FIELD(SlotArgs, row_bytes)
      .FIELD(SlotArgs, num_scales)
      .FIELD(SlotArgs, scale_bytes)
      .FIELD(SlotArgs, scales_pitch)
      .FIELD(SlotArgs, num_rank_sums)
      .FIELD(SlotArgs, tile_words)
      .FIELD(SlotArgs, buffer_bytes)
      .FIELD(SlotArgs, is_expanded)
      .FIELD(SlotArgs, heeds_nodes)
      .FIELD(SlotArgs, zeroes_gaps)
      .FIELD(SlotArgs, returns_each_slot);
}

}  // namespace deep_ep_fast

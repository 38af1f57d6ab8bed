// Helpers of the Python bindings.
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

// Python gives the members by keyword. The others are 0.
template <class Struct>
auto bind_struct(py::module_& module, const char* name) {
  return py::class_<Struct>(module, name).def(py::init([](const py::kwargs& members) {
    const py::object value = py::cast(Struct{});
    for (const auto& [member, given] : members) py::setattr(value, member, given);
    return value.cast<Struct>();
  }));
}

// Python passes these structs of plain numbers as tuples.
template <class Struct, class Word>
struct TupleCaster {
  PYBIND11_TYPE_CASTER(Struct, py::detail::const_name("tuple"));
  bool load(py::handle source, bool) {
    const auto words = source.cast<std::array<Word, sizeof(Struct) / sizeof(Word)>>();
    return std::memcpy(&value, words.data(), sizeof(value));
  }
  static py::handle cast(const Struct&, py::return_value_policy, py::handle) { return nullptr; }
};

void bind_prepared_calls(py::module_& module);

}  // namespace deep_ep_fast

// Reads torch's tensors through their Python methods, since this module has no torch headers. A
// call from here costs a fraction of one from Python.
#pragma once

#include "binding.h"
#include "constants.h"

namespace deep_ep_fast {

// Each name is interned once, and never freed.
#define INTERNED(name)                                               \
  [] {                                                               \
    static PyObject* const text = PyUnicode_InternFromString(#name); \
    return py::handle(text);                                         \
  }()
#define ATTRIBUTE(owner, name) py::getattr(owner, INTERNED(name))
#define CALL(owner, name) checked(PyObject_CallMethodNoArgs(owner.ptr(), INTERNED(name).ptr()))

inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline u64 address_of(py::handle tensor) {
  return tensor.is_none() ? 0 : CALL(tensor, data_ptr).cast<u64>();
}

// Of a tuple or a list. Items past the fourth are ignored.
inline void read(py::handle tensors, Fields& fields) {
  fields = {};
  const py::object items = checked(PySequence_Fast(tensors.ptr(), "no sequence of tensors"));
  for (int i = 0; i < kNumFields && i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
    fields[i] = address_of(PySequence_Fast_GET_ITEM(items.ptr(), i));
  }
}

inline void read(py::handle vector, StatsVector& stats) {
  stats = {};
  if (vector.is_none()) return;
  stats = {address_of(vector), vector.attr("stride")(0).cast<i64>(),
           CALL(vector, element_size).cast<i32>()};
}

inline void read(py::handle routes, Routes& value) {
  value = {ATTRIBUTE(routes, num_tokens).cast<u32>(), ATTRIBUTE(routes, num_compact).cast<u32>(),
           ATTRIBUTE(routes, num_rows).cast<u32>(),   ATTRIBUTE(routes, max_tokens).cast<u32>(),
           address_of(ATTRIBUTE(routes, sent)),       address_of(ATTRIBUTE(routes, received))};
}

struct MemoryHandleCaster {
  PYBIND11_TYPE_CASTER(MemoryHandle, py::detail::const_name("bytes"));
  bool load(py::handle source, bool) {
    return source.cast<std::string>().copy(reinterpret_cast<char*>(&value), sizeof(value)) ==
           sizeof(value);
  }
  static py::handle cast(const MemoryHandle& handle, py::return_value_policy, py::handle) {
    return py::bytes(reinterpret_cast<const char*>(&handle), sizeof(handle)).release();
  }
};

template <class T>
struct TensorCaster {
  PYBIND11_TYPE_CASTER(T, py::detail::const_name("object"));
  bool load(py::handle source, bool) { return read(source, value), true; }
};

// The part of a prepared call's key that describes its tensors: all that the checks read of them,
// and whether they need a copy. A number of rows counts only as right or wrong. It takes anything,
// and leaves its faults to the checks.
inline py::bytes kinds(i64 num_rows, const py::args& tensors) {
  std::string key;
  const auto add = [&](auto word) { key.append(reinterpret_cast<char*>(&word), sizeof(word)); };
  for (const py::handle tensor : tensors) {
    if (tensor.is_none()) {
      add('n');
      continue;
    }
    try {
      const auto shape = ATTRIBUTE(tensor, shape).cast<py::tuple>();
      add('t'), add(shape.size()), add(shape[0].cast<i64>() == num_rows);
      for (size_t i = 1; i < shape.size(); ++i) add(shape[i].cast<i64>());
      add(ATTRIBUTE(tensor, dtype).ptr());  // Torch has one lasting object for each type.
      add(py::hash(ATTRIBUTE(tensor, device)));
      // A sparse tensor has no address, and throws here.
      add(address_of(tensor) % 16 == 0 && CALL(tensor, is_contiguous).ptr() == Py_True &&
          CALL(tensor, is_neg).ptr() == Py_False);
    } catch (const std::exception&) {
      return "no dense tensor with rows";
    }
  }
  return key;
}

}  // namespace deep_ep_fast

#define CASTER(Struct, ...) \
  template <>               \
  struct type_caster<deep_ep_fast::Struct> : deep_ep_fast::__VA_ARGS__ {};

namespace pybind11::detail {
CASTER(Fields, TensorCaster<deep_ep_fast::Fields>)
CASTER(Routes, TensorCaster<deep_ep_fast::Routes>)
CASTER(StatsVector, TensorCaster<deep_ep_fast::StatsVector>)
CASTER(MemoryHandle, MemoryHandleCaster)
CASTER(MoveGrid, TupleCaster<deep_ep_fast::MoveGrid, deep_ep_fast::u32>)
CASTER(RecvLayout, TupleCaster<deep_ep_fast::RecvLayout, deep_ep_fast::u64>)
CASTER(RowSignals, TupleCaster<deep_ep_fast::RowSignals, deep_ep_fast::u64>)
CASTER(PlanLayout, TupleCaster<deep_ep_fast::PlanLayout, deep_ep_fast::u64>)
}  // namespace pybind11::detail

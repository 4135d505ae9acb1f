// Makes the ShardedTensors that wrap results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "dispatch_torch.h"

namespace sharded::python {

// Wrappers that hold no shard yet. Torch makes them much faster in a row than one for each op, because its code for
// that then stays in the processor's cache. Each is handed out once, and none refers to a group or to any data.
class Stock {
 public:
  // Each form has a `shape` object of its own, which so stands for the strides too.
  static Ref take(PyObject* form, PyObject* shape, PyObject* dtype, PyObject* device) {
    static Stock* const stocks = new Stock[kStocks];  // never freed, since Python may have ended by then
    const Ref inference = call(given.is_inference_mode_enabled);  // which decides what kind of tensor torch makes
    Stock& stock = stocks[mixed(mixed(0, uintptr_t(shape)), uintptr_t(dtype)) % kStocks];
    const bool fits = stock.shape_ == shape && stock.dtype_ == dtype && stock.inference_ == inference &&
                      equal(stock.device_, device);
    if (fits && stock.left_) return stock.pop();
    // Batches grow with use, so a shape that is seen once wastes nothing. Other threads may run while one is made or
    // freed, so `stock` changes only in the swap.
    Stock fresh(form, shape, dtype, device, inference, fits ? std::min(2 * stock.made_, kLargestBatch) : 1);
    Ref wrapper = fresh.pop();
    std::swap(stock, fresh);
    return wrapper;
  }

 private:
  static constexpr int kStocks = 256, kLargestBatch = 16;

  Stock() = default;
  Stock(PyObject* form, PyObject* shape, PyObject* dtype, PyObject* device, PyObject* inference, int count)
      : shape_(share(shape)), dtype_(share(dtype)), device_(share(device)), inference_(share(inference)), made_(count) {
    const Ref strides = get(form, names.wrapper_strides);
    const Ref arguments = tuple_of(given.ShardedTensor, shape, strides, Py_None, Py_None, dtype, given.strided, device);
    for (; left_ < count; ++left_) {
      wrappers_[left_] = Ref(PyObject_Call(given.make_wrapper, arguments, nullptr));
      PyObject_GC_UnTrack(wrappers_[left_]);  // or `gc.get_objects` would list tensors that have no fields
    }
    for (int index = 0; index < count; ++index) call(given.forbid_data_ptr, wrappers_[index]);
  }

  Ref pop() {
    PyObject_GC_Track(wrappers_[--left_]);
    return std::move(wrappers_[left_]);
  }

  Ref shape_, dtype_, device_, inference_, wrappers_[kLargestBatch];
  int made_ = 0, left_ = 0;
};

// `new_tensor` in tensor/state.py. `shape` is the form's.
inline Ref new_tensor(PyObject* local, PyObject* form, PyObject* shape) {
  Ref tensor = Stock::take(form, shape, read(local, members.dtype), device_of(local));
  const Attributes fields(tensor);
  fields.set(given.local_field, local);
  fields.set(given.form_field, form);
  return tensor;
}

// `_with_reference` in tensor/state.py, for `aliases.views`.
inline void list_view(PyObject* aliases, PyObject* view) {
  Ref views = get(aliases, names.views);
  const Py_ssize_t count = views == Py_None ? 0 : PyList_Size(views);
  if (count == 0 || (count >= 8 && !(count & (count - 1)))) {
    Ref alive(PyList_New(0));
    for (Py_ssize_t index = 0; index < count; ++index) {
      const Ref reference(PySequence_GetItem(views, index));
      if (call(reference) != Py_None && PyList_Append(alive, reference)) throw PythonError{};
    }
    set(aliases, names.views, alive);
    views = std::move(alive);
  }
  if (PyList_Append(views, Ref(PyWeakref_NewRef(view, nullptr)))) throw PythonError{};
}

// What `view_of` in tensor/state.py does to a new tensor, where no sum is pending.
inline void mark_as_view(PyObject* view, PyObject* base, PyObject* remake) {
  Ref aliases = Attributes(base).find(given.aliases_field);
  if (aliases == Py_None) {
    aliases = call(given.AliasState);
    set(base, given.aliases_field, aliases);
  }
  set(aliases, names.viewed, Py_True);
  const Attributes fields(view);
  fields.set(given.aliases_field, aliases);
  fields.set(given.has_base_field, Py_True);
  fields.set(given.origin_field, tuple_of(base, remake, call(given.is_grad_enabled)));
  if (call(given.is_inference_mode_enabled) == Py_False) list_view(aliases, view);
}

}  // namespace sharded::python

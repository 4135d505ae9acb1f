// Prepared calls: their operands are checked once, and then they run any number of times without the GIL.
#pragma once

#include <memory>
#include <new>

#include "channel.h"
#include "objects.h"
#include "pages.h"
#include "strided.h"

namespace sharded {

// The kernels in use. A call looks them up when it runs.
inline const RowKernels* kernels = nullptr;
inline const StridedKernels* strided = nullptr;

struct IndexOutOfRange {
  long long index, size;
};

struct Call {
  virtual ~Call() = default;
  virtual void run(Watchdog& watchdog) const = 0;

  const char* shared_memory = nullptr;  // of a collective's group
};

constexpr char kCallName[] = "sharded.Call";

// A capsule that owns a call of `body(watchdog)`.
template <class Body>
PyObject* new_call(Body body, const char* shared_memory = nullptr) {
  struct Bound : Call {
    explicit Bound(Body&& body) : body(std::move(body)) {}
    void run(Watchdog& watchdog) const override { body(watchdog); }
    Body body;
  };
  std::unique_ptr<Call> call = std::make_unique<Bound>(std::move(body));
  call->shared_memory = shared_memory;
  const auto destroy = [](PyObject* capsule) { delete static_cast<Call*>(PyCapsule_GetPointer(capsule, kCallName)); };
  python::Ref capsule(PyCapsule_New(call.get(), kCallName, destroy));
  call.release();
  return capsule.release();
}

// A module's function, whose C++ exceptions become Python's.
template <PyObject* (*kFunction)(PyObject* args)>
PyObject* guarded(PyObject*, PyObject* args) try {
  return kFunction(args);
} catch (const python::PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const IndexOutOfRange& error) {
  return PyErr_Format(PyExc_IndexError, "index %lld is out of range for a dim of size %lld", error.index, error.size);
}

// Without a residual, `total` isn't written.
inline void add_norm(DType dtype, const Norm& norm, int64_t rows, const char* x, const char* residual, char* total, char* out, int threads) {
  const int64_t row_bytes = norm.hidden * element_bytes(dtype);
  prefer_huge_pages(out, rows * row_bytes);
  if (residual) prefer_huge_pages(total, rows * row_bytes);
  for_each_row(rows, norm.hidden, threads, [&](int64_t row) {
    const int64_t at = row * row_bytes;
    kernels->norm(dtype, norm, x + at, residual ? residual + at : nullptr, residual ? total + at : nullptr, out + at);
  });
}

// Adds the functions that prepare calls without collectives. Returns 0, or -1 with an exception set.
int add_calls(PyObject* module);

}  // namespace sharded

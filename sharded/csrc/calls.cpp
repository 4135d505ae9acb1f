// Each function here returns a prepared call, or None for operands that its kernel doesn't take.
#include "calls.h"

#include <cstring>
#include <iterator>

#include "products.h"
#include "views.h"

namespace sharded {
namespace {

using namespace python;

template <class Number>
Number read_at(const char* data, int64_t offset) {
  Number number;
  std::memcpy(&number, data + offset, sizeof number);
  return number;
}

PyObject* prepare_linear(PyObject* args) {
  PyObject *input, *weights, *bias, *output;
  int threads;
  if (!PyArg_ParseTuple(args, "OO!OOi", &input, &PyTuple_Type, &weights, &bias, &output, &threads)) return nullptr;
  const auto x = dense(input), out = dense(output);
  const Extent written = extent_of(output);
  const auto products = x ? products_of(*x, weights, bias, written) : std::nullopt;
  if (!products || !out || !out->ndim || out->shape.back() != products->out_features) Py_RETURN_NONE;
  if (out->count != products->tokens * products->out_features || written.overlaps({extent_of(input), extent_of(bias)})) Py_RETURN_NONE;
  return new_call([products = *products, dtype = out->dtype, out = out->data, threads](Watchdog&) { products.run(dtype, out, threads); });
}

PyObject* prepare_grouped_linear(PyObject* args) {
  PyObject* objects[4];
  int threads;
  if (!PyArg_ParseTuple(args, "OOOOi", objects, objects + 1, objects + 2, objects + 3, &threads)) return nullptr;
  const auto x = floats_of(objects[0]), offsets = view_of(objects[2]), out = floats_of(objects[3]);
  const auto weights = weight_of(objects[1], true);
  if (!x || !weights || !offsets || !out || x->ndim() != 2 || !x->is_contiguous() || !weights->fits(*x->dtype, x->shape[1])) Py_RETURN_NONE;
  const int64_t rows = x->shape[0], out_features = weights->matrix.rows, item = x->item_bytes;
  if (!offsets->has_type(kDLInt, 4) || offsets->shape != Sizes{weights->count}) Py_RETURN_NONE;
  if (out->dtype != x->dtype || out->shape != Sizes{rows, out_features} || !out->steps_by(1, item)) Py_RETURN_NONE;
  if (!out->can_be_written_beside({x->extent(), offsets->extent()}) || weights->overlaps(out->extent())) Py_RETURN_NONE;
  if (!out->count) return new_call([](Watchdog&) {});

  const Linear whole{weights->matrix, *x->dtype, *x->dtype, rows, x->data, nullptr, out->data, out->strides[0]};
  return new_call([=, stack = *weights, ends = offsets->data, end_step = offsets->strides[0]](Watchdog&) {
    int64_t done = 0;
    for (int64_t expert = 0; expert < stack.count; ++expert) {
      Linear op = whole;
      op.tokens = std::clamp<int64_t>(read_at<int32_t>(ends, expert * end_step), done, rows) - done;
      op.weight = stack.at(expert), op.x += done * op.weight.columns * item, op.out += done * op.out_stride;
      multiply(op, threads);
      done += op.tokens;
    }
    for (; done < rows; ++done) std::memset(whole.out + done * whole.out_stride, 0, out_features * item);
  });
}

// Either output may be the input or the residual itself.
PyObject* prepare_add_norm(PyObject* args) {
  PyObject *input, *residual, *weight, *bias, *normed, *total;
  Norm norm{};
  int centered, threads;
  long long hidden;
  if (!PyArg_ParseTuple(args, "OOOOOOpLdfi", &input, &residual, &weight, &bias, &normed, &total, &centered, &hidden, &norm.eps,
                        &norm.weight_offset, &threads)) return nullptr;
  const auto x = dense(input);
  if (!x || hidden <= 0 || x->count % hidden || normed == Py_None) Py_RETURN_NONE;
  const auto residuals = address_of(residual, x->dtype, x->count), totals = address_of(total, x->dtype, x->count);
  const auto weights = address_of(weight, x->dtype, hidden), biases = address_of(bias, x->dtype, hidden);
  const auto out = address_of(normed, x->dtype, x->count);
  if (!residuals || !totals || !weights || !biases || !out || extent_of(normed).overlaps(extent_of(total))) Py_RETURN_NONE;
  for (const Extent written : {extent_of(normed), extent_of(total)}) {
    if (written.partly_overlaps(extent_of(input)) || written.partly_overlaps(extent_of(residual))) Py_RETURN_NONE;
    if (written.overlaps({extent_of(weight), extent_of(bias)})) Py_RETURN_NONE;
  }
  norm.centered = centered, norm.hidden = hidden, norm.weight = *weights, norm.bias = *biases;
  return new_call([=, dtype = x->dtype, rows = x->count / hidden, x = x->data,
                   residual = *residuals, total = *totals, out = *out](Watchdog&) {
    if (total && !residual && total != x) std::memcpy(total, x, rows * norm.hidden * element_bytes(dtype));
    add_norm(dtype, norm, rows, x, residual, total ? total : out, out, threads);
  });
}

// Broadcasts an input, and says whether the output is apart from it or is the very same elements.
bool fits_pointwise(View& input, const View& out) {
  if (!input.expand(out.shape)) return false;
  return !out.extent().overlaps(input.extent()) || (input.data == out.data && input.strides == out.strides && input.dtype == out.dtype);
}

PyObject* prepare_pointwise(PyObject* args) {
  const char* name;
  PyObject *output, *first, *second;
  int threads;
  if (!PyArg_ParseTuple(args, "sOOOi", &name, &output, &first, &second, &threads)) return nullptr;
  const auto named = std::find_if(std::begin(kFormulaNames), std::end(kFormulaNames),
                                  [&](const char* each) { return !std::strcmp(each, name); });
  const Formula formula = Formula(named - kFormulaNames);
  auto out = floats_of(output), a = floats_of(first), b = floats_of(second);
  const bool is_number = PyFloat_Check(second) || PyLong_Check(second);
  if (named == std::end(kFormulaNames) || (formula >= kAdd ? !b && !is_number : second != Py_None)) Py_RETURN_NONE;
  if (!out || !a || out->may_overlap_itself() || !fits_pointwise(*a, *out) || (b && !fits_pointwise(*b, *out))) Py_RETURN_NONE;
  const double number = is_number ? PyFloat_AsDouble(second) : 0;
  if (PyErr_Occurred()) {  // an int beyond all floats
    PyErr_Clear();
    Py_RETURN_NONE;
  }
  const auto grid = grid_of(*out, *a, b ? &*b : nullptr);
  if (!grid) Py_RETURN_NONE;

  const Pointwise op{formula, {*out->dtype, *a->dtype, b ? *b->dtype : kFloat32}, float(number), *grid};
  return new_call([count = out->count, threads, op](Watchdog&) {
    constexpr int64_t kChunk = 4096;
    for_each_row((count + kChunk - 1) / kChunk, kChunk, threads,
                 [&](int64_t chunk) { strided->pointwise(op, chunk * kChunk, std::min(count, (chunk + 1) * kChunk)); });
  });
}

// The output may keep the last dim, with a size of 1.
PyObject* prepare_mean(PyObject* args) {
  PyObject *output, *input;
  int threads;
  if (!PyArg_ParseTuple(args, "OOi", &output, &input, &threads)) return nullptr;
  auto out = floats_of(output), a = floats_of(input);
  if (!out || !a || !a->ndim() || !out->can_be_written_beside({a->extent()})) Py_RETURN_NONE;
  const int64_t size = a->shape.back(), step = a->narrow_to_first(a->ndim() - 1);
  if (out->ndim() < a->ndim()) out->shape.push_back(1), out->strides.push_back(0);
  const auto grid = out->shape == a->shape ? grid_of(*out, *a, nullptr, Grid::Dim{size, {0, step, 0}}) : std::nullopt;
  if (!grid) Py_RETURN_NONE;
  return new_call([=, rows = out->count, op = Pointwise{kCopy, {*out->dtype, *a->dtype}, 0, *grid}](Watchdog&) {
    for_each_row(rows, size, threads, [&](int64_t row) { strided->mean(op, row); });
  });
}

// Copies the first input of a grid to its output, each moved by an offset.
void copy_items(const Grid& grid, int64_t item_bytes, int64_t to, int64_t from) {
  const auto [size, steps] = grid.dims[0];
  const bool is_dense = steps[0] == item_bytes && steps[1] == item_bytes;
  const int64_t runs = is_dense ? 1 : size, run_bytes = is_dense ? size * item_bytes : item_bytes;
  Cursor cursor(grid, 0);
  for (int64_t rows = grid.rows(); rows--; cursor.next_row()) {
    for (int64_t run = 0; run < runs; ++run) {
      std::memcpy(cursor.at[0] + to + run * steps[0], cursor.at[1] + from + run * steps[1], run_bytes);
    }
  }
}

// For `index_copy_`, where the index counts in the output, and `index_select`, where it counts in the source. Any real dtype will do.
PyObject* prepare_indexed_copy(PyObject* args) {
  PyObject *output, *input, *indices;
  long long dim;
  int indexes_output;
  if (!PyArg_ParseTuple(args, "OOLOp", &output, &input, &dim, &indices, &indexes_output)) return nullptr;
  auto out = view_of(output), source = view_of(input), index = view_of(indices);
  if (!out || !source || !index || !index->has_type(kDLInt, 8) || index->ndim() != 1) Py_RETURN_NONE;
  if (!out->has_type(source->type_code, source->item_bytes) || out->ndim() != source->ndim()) Py_RETURN_NONE;
  if (dim < -out->ndim() || dim >= out->ndim() || !out->can_be_written_beside({source->extent(), index->extent()})) Py_RETURN_NONE;
  if (dim < 0) dim += out->ndim();
  const int64_t size = (indexes_output ? out : source)->shape[dim], count = (indexes_output ? source : out)->shape[dim];
  const int64_t out_step = out->narrow_to_first(dim), source_step = source->narrow_to_first(dim);
  const auto grid = count == index->count && out->shape == source->shape ? grid_of(*out, *source, nullptr) : std::nullopt;
  if (!grid) Py_RETURN_NONE;

  return new_call([=, is_empty = !out->count, item_bytes = out->item_bytes, index = index->data, index_step = index->strides[0],
                   grid = *grid](Watchdog&) {
    for (int64_t at = 0; at < count; ++at) {
      const int64_t chosen = read_at<int64_t>(index, at * index_step);
      if (chosen < 0 || chosen >= size) throw IndexOutOfRange{chosen, size};
      if (!is_empty) copy_items(grid, item_bytes, (indexes_output ? chosen : at) * out_step, (indexes_output ? at : chosen) * source_step);
    }
  });
}

PyObject* prepare_attention(PyObject* args) {
  PyObject* objects[5];
  float scale;
  int threads;
  if (!PyArg_ParseTuple(args, "OOOOfOi", objects, objects + 1, objects + 2, objects + 3, &scale, objects + 4, &threads)) return nullptr;
  auto query = floats_of(objects[0]), key = floats_of(objects[1]), value = floats_of(objects[2]);
  auto mask = floats_of(objects[3]), out = floats_of(objects[4]);
  for (const auto& each : {query, key, value, out}) {
    if (!each || each->ndim() != 4 || each->dtype != query->dtype || !each->steps_by(3, each->item_bytes)) Py_RETURN_NONE;
  }
  const int64_t batch = query->shape[0], heads = query->shape[1], length = query->shape[2], key_width = query->shape[3];
  const int64_t kv_heads = key->shape[1], capacity = key->shape[2], value_width = value->shape[3];
  if (key->shape != Sizes{batch, kv_heads, capacity, key_width}) Py_RETURN_NONE;
  if (value->shape != Sizes{batch, kv_heads, capacity, value_width}) Py_RETURN_NONE;
  if (out->shape != Sizes{batch, heads, length, value_width} || !kv_heads || heads % kv_heads || capacity > INT32_MAX) Py_RETURN_NONE;
  if (mask ? mask->dtype != query->dtype && mask->dtype != kFloat32 : objects[3] != Py_None) Py_RETURN_NONE;
  if (!out->can_be_written_beside({query->extent(), key->extent(), value->extent(), extent_of(objects[3])})) Py_RETURN_NONE;
  if (mask && !mask->expand({batch, heads, length, capacity})) Py_RETURN_NONE;

  const auto operand = [](const std::optional<View>& view) {
    return view ? Attention::Operand{view->data, view->strides[0], view->strides[1], view->strides[2]} : Attention::Operand{};
  };
  const Attention op{*query->dtype, mask ? *mask->dtype : kFloat32, scale, heads / kv_heads, length, capacity, key_width, value_width,
                     operand(query), operand(key), operand(value), operand(out), operand(mask), mask ? mask->strides[3] : 0};
  return new_call([=, jobs = out->count ? batch * kv_heads : 0](Watchdog&) {
    for_each_row(jobs, capacity * (key_width + value_width), threads,
                 [&](int64_t job) { strided->attention(op, job / kv_heads, job % kv_heads, scratch_of(op.scratch_bytes())); });
  });
}

PyMethodDef methods[] = {
    {"prepare_linear", guarded<prepare_linear>, METH_VARARGS, "prepare_linear(x, weights, bias, out, threads)"},
    {"prepare_grouped_linear", guarded<prepare_grouped_linear>, METH_VARARGS, "prepare_grouped_linear(x, weights, offsets, out, threads)"},
    {"prepare_add_norm", guarded<prepare_add_norm>, METH_VARARGS,
     "prepare_add_norm(x, residual, weight, bias, normed, total, centered, hidden, eps, weight_offset, threads)"},
    {"prepare_pointwise", guarded<prepare_pointwise>, METH_VARARGS, "prepare_pointwise(name, out, a, b, threads)"},
    {"prepare_mean", guarded<prepare_mean>, METH_VARARGS, "prepare_mean(out, a, threads)"},
    {"prepare_indexed_copy", guarded<prepare_indexed_copy>, METH_VARARGS, "prepare_indexed_copy(out, source, dim, index, indexes_output)"},
    {"prepare_attention", guarded<prepare_attention>, METH_VARARGS, "prepare_attention(query, key, value, mask, scale, out, threads)"},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

int add_calls(PyObject* module) { return PyModule_AddFunctions(module, methods); }

}  // namespace sharded

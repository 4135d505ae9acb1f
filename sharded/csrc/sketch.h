// A tensor's sketch: a few weighted sums of its elements. The twin of `sketches` in comm/agreement/fingerprints.py.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <type_traits>

#include "tensors.h"

namespace sharded::python {

constexpr int kSums = 16, kWeights = 4096, kMostDims = 16;
constexpr double kForNonFinite = 1.5;
using Sketch = std::array<double, kSums>;

inline float sketch_weights[kWeights];

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct BFloat16Bits {
  uint16_t bits;
  operator float() const { return from_bits(uint32_t(bits) << 16); }
};

struct Float16Bits {
  uint16_t bits;
  operator float() const {
    const uint32_t magnitude = (bits & 0x7fff) << 13, infinite = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return from_bits(magnitude | infinite | uint32_t(bits & 0x8000) << 16) * 0x1p112f;  // from a bias of 15 to 127
  }
};

// `at` is asked for each index in turn.
template <class Sum, class At>
Sketch weighted_sums(int64_t count, At at) {
  Sketch total{};
  for (int64_t start = 0; start < count; start += kWeights) {
    const int length = std::min<int64_t>(kWeights, count - start);
    Sum sums[kSums] = {};
    int done = 0;
    for (; done + kSums <= length; done += kSums) {
#pragma GCC unroll 1  // or it is vectorised across the outer loop
      for (int lane = 0; lane < kSums; ++lane) sums[lane] += Sum(at(start + done + lane)) * sketch_weights[done + lane];
    }
    for (; done < length; ++done) sums[done % kSums] += Sum(at(start + done)) * sketch_weights[done];
    for (int lane = 0; lane < kSums; ++lane) total[lane] += double(sums[lane]) * sketch_weights[start / kWeights % kWeights];
  }
  return total;
}

// Visits every `step`-th element of a strided tensor, in the order in which they read.
class Walk {
 public:
  Walk(const DLTensor& tensor, int64_t step) : tensor_(tensor) {
    for (int dim = tensor.ndim - 1; dim >= 0; step /= tensor.shape[dim--]) steps_[dim] = step % tensor.shape[dim];
  }

  int64_t next_offset() {
    int64_t offset = 0, carry = 0;
    for (int dim = tensor_.ndim - 1; dim >= 0; --dim) {
      offset += index_[dim] * tensor_.strides[dim];
      index_[dim] += steps_[dim] + carry;
      carry = index_[dim] >= tensor_.shape[dim];
      index_[dim] -= carry * tensor_.shape[dim];
    }
    return offset;
  }

 private:
  const DLTensor& tensor_;
  int64_t index_[kMostDims] = {}, steps_[kMostDims];
};

template <class Element>
Sketch sketch_as(const DLTensor& tensor, int64_t count, int64_t step, bool is_dense) {
  constexpr bool is_narrow = !std::is_integral_v<Element> && sizeof(Element) <= 4;
  using Sum = std::conditional_t<is_narrow, float, double>;
  const Element* data = reinterpret_cast<const Element*>(tensor.data + tensor.byte_offset);
  if (is_dense) {
    const Sketch quick = step == 1 ? weighted_sums<Sum>(count, [&](int64_t index) { return data[index]; })
                                   : weighted_sums<Sum>(count, [&](int64_t index) { return data[index * step]; });
    if (std::all_of(quick.begin(), quick.end(), [](double sum) { return std::isfinite(sum); })) return quick;
  }
  Walk walk(tensor, step);
  return weighted_sums<double>(count, [&](int64_t index) {
    const double value = Sum(data[is_dense ? index * step : walk.next_offset()]);
    return std::isfinite(value) ? value : kForNonFinite;
  });
}

// Of `count` elements that lie `step` apart, which the tensor must have. Nothing, for a rare dtype.
inline std::optional<Sketch> sketch_of(const DLTensor& tensor, int64_t count, int64_t step) {
  if (tensor.ndim > kMostDims) return std::nullopt;
  const bool is_dense = !has_gaps(tensor);
  const auto is = [&](int code, int bits) { return tensor.type_code == code && tensor.bits == bits; };
  if (is(kDLFloat, 32)) return sketch_as<float>(tensor, count, step, is_dense);
  if (is(kDLBfloat, 16)) return sketch_as<BFloat16Bits>(tensor, count, step, is_dense);
  if (is(kDLFloat, 16)) return sketch_as<Float16Bits>(tensor, count, step, is_dense);
  if (is(kDLFloat, 64)) return sketch_as<double>(tensor, count, step, is_dense);
  if (is(kDLInt, 64)) return sketch_as<int64_t>(tensor, count, step, is_dense);
  if (is(kDLInt, 32)) return sketch_as<int32_t>(tensor, count, step, is_dense);
  if (is(kDLBool, 8)) return sketch_as<uint8_t>(tensor, count, step, is_dense);
  return std::nullopt;
}

}  // namespace sharded::python

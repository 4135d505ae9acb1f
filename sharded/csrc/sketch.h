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

constexpr int kSums = 16, kWeights = 4096;
constexpr int kLargestSmall = 1024, kSamples = 64;  // as in comm/agreement/ledger.py
constexpr double kForNonFinite = 1.5, kClamp = 8;
using Sketch = std::array<double, 2 * kSums>;  // of the elements, and then of the clamped ones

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

// Of at most kWeights elements.
template <class Sum, class At>
Sketch weighted_sums(int count, At at) {
  constexpr int kWidth = 16 / sizeof(Sum), kVectors = kSums / kWidth;
  typedef Sum Vector __attribute__((vector_size(16)));
  const Vector highest = Vector{} + Sum(kClamp);
  Vector sums[2 * kVectors] = {};
  const auto add_lanes = [&](int first, auto value_at) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      Vector values, weights;
      for (int lane = 0, index = first + vector * kWidth; lane < kWidth; ++lane) {
        values[lane] = value_at(index + lane), weights[lane] = sketch_weights[index + lane];
      }
      const Vector above = values > -highest ? values : -highest;
      sums[vector] += values * weights;
      sums[kVectors + vector] += (above < highest ? above : highest) * weights;
    }
  };
  int done = 0;
  for (; done + kSums <= count; done += kSums) add_lanes(done, at);
  if (done < count) add_lanes(done, [&](int index) { return index < count ? at(index) : 0; });
  Sketch sketch;
  for (int lane = 0; lane < 2 * kSums; ++lane) sketch[lane] = sums[lane / kWidth][lane % kWidth];
  return sketch;
}

// Adds the run of at most kWeights elements that comes at this place in its tensor.
template <class Element>
void add_run(Sketch& total, const Element* run, int count, int64_t place) {
  using Sum = std::conditional_t<!std::is_integral_v<Element> && sizeof(Element) <= 4, float, double>;
  Sketch sums = weighted_sums<Sum>(count, [&](int index) { return Sum(run[index]); });
  if (!std::all_of(sums.begin(), sums.end(), [](double sum) { return std::isfinite(sum); })) {
    sums = weighted_sums<double>(count, [&](int index) { return std::isfinite(Sum(run[index])) ? Sum(run[index]) : kForNonFinite; });
  }
  for (size_t lane = 0; lane < sums.size(); ++lane) total[lane] += sums[lane] * sketch_weights[place % kWeights];
}

// Where an element lies, given its place in the order in which the elements read.
inline int64_t offset_of(const DLTensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int dim = tensor.ndim - 1; dim > 0; index /= tensor.shape[dim--]) offset += index % tensor.shape[dim] * tensor.strides[dim];
  return offset + index * tensor.strides[0];
}

template <class Element>
const Element* copy_run(const DLTensor& tensor, const Element* data, int64_t start, int count, Element* copy) {
  const int64_t length = tensor.shape[tensor.ndim - 1], stride = tensor.strides[tensor.ndim - 1];
  for (int done = 0; done < count;) {
    const Element* from = data + offset_of(tensor, start + done);
    const int64_t in_row = std::min<int64_t>(count - done, length - (start + done) % length);
    for (int64_t index = 0; index < in_row; ++index) copy[done++] = from[index * stride];
  }
  return copy;
}

template <class Element>
Sketch sketch_as(const DLTensor& tensor, bool of_samples) {
  const Element* data = reinterpret_cast<const Element*>(tensor.data + tensor.byte_offset);
  const int64_t count = count_of(tensor);
  const bool is_dense = !has_gaps(tensor);
  Element copy[kWeights];
  Sketch total{};
  if (of_samples) {
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      const int64_t index = sample * (count - 1) / (kSamples - 1);
      copy[sample] = data[is_dense ? index : offset_of(tensor, index)];
    }
    add_run(total, copy, kSamples, 0);
    return total;
  }
  for (int64_t start = 0; start < count; start += kWeights) {
    const int length = std::min<int64_t>(kWeights, count - start);
    add_run(total, is_dense ? data + start : copy_run(tensor, data, start, length, copy), length, start / kWeights);
  }
  return total;
}

// Of a tensor that has elements. Nothing, for a rare dtype.
inline std::optional<Sketch> sketch_of(const DLTensor& tensor, bool of_samples) {
  const auto is = [&](int code, int bits) { return tensor.type_code == code && tensor.bits == bits; };
  if (is(kDLFloat, 32)) return sketch_as<float>(tensor, of_samples);
  if (is(kDLBfloat, 16)) return sketch_as<BFloat16Bits>(tensor, of_samples);
  if (is(kDLFloat, 16)) return sketch_as<Float16Bits>(tensor, of_samples);
  if (is(kDLFloat, 64)) return sketch_as<double>(tensor, of_samples);
  if (is(kDLInt, 64)) return sketch_as<int64_t>(tensor, of_samples);
  if (is(kDLInt, 32)) return sketch_as<int32_t>(tensor, of_samples);
  if (is(kDLBool, 8)) return sketch_as<uint8_t>(tensor, of_samples);
  return std::nullopt;
}

}  // namespace sharded::python

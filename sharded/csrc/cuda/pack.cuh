// What one thread loads or stores at once: 16 bytes, or a single element where rows are not aligned for that.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#define SHARDED_DEVICE __device__ __forceinline__

namespace sharded::cuda {

template <class To, class From>
SHARDED_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T, int kCount>
struct Array {
  T at[kCount];
};

// Each thread holds `kCount` packs in registers, and loads them all at once.
template <class T, bool kWide, int kCount>
struct Pack {
  using Bits = std::conditional_t<kWide, uint4, std::conditional_t<sizeof(T) == 4, unsigned, unsigned short>>;
  static constexpr int kWidth = sizeof(Bits) / sizeof(T);
  static constexpr int kHeld = kCount;
  static constexpr int kTeam = kWide ? 8 : 32;  // threads whose packs lie side by side: a cache line's, or a warp
  using Floats = Array<float, kWidth>;

  // Half-precision values convert two at a time.
  static constexpr bool kPaired = kWide && sizeof(T) == 2;
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pairs = Array<std::conditional_t<kIsHalf, __half2, __nv_bfloat162>, 4>;

  static SHARDED_DEVICE Floats widen(const Bits& bits) {
    if constexpr (kPaired) {
      const auto words = bit_cast<Array<unsigned, 4>>(bits);
      Floats values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned word = words.at[i];  // a bf16 is the upper half of an fp32, so one instruction widens it
        values.at[2 * i] = kIsHalf ? float(bit_cast<__half2>(word).x) : bit_cast<float>(word << 16);
        values.at[2 * i + 1] = kIsHalf ? float(bit_cast<__half2>(word).y) : bit_cast<float>(word & 0xffff0000u);
      }
      return values;
    } else if constexpr (kWide) {
      return bit_cast<Floats>(bits);
    } else {
      return {{float(bit_cast<T>(bits))}};
    }
  }

  // The compiler would keep the floats of a first `widen`, in twice the registers. It can't know that `zero` is 0.
  static SHARDED_DEVICE Floats widen_again(Bits bits, unsigned zero) {
    if constexpr (kPaired) bits = {bits.x ^ zero, bits.y ^ zero, bits.z ^ zero, bits.w ^ zero};
    return widen(bits);
  }

  static SHARDED_DEVICE Bits round(const Floats& values) {
    if constexpr (kPaired) {
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsHalf) {
          pairs.at[i] = __floats2half2_rn(values.at[2 * i], values.at[2 * i + 1]);
        } else {
          pairs.at[i] = __floats2bfloat162_rn(values.at[2 * i], values.at[2 * i + 1]);
        }
      }
      return bit_cast<Bits>(pairs);
    } else if constexpr (kWide) {
      return bit_cast<Bits>(values);
    } else {
      return bit_cast<Bits>(T(values.at[0]));
    }
  }
};

}  // namespace sharded::cuda

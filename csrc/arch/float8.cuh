// float8_e4m3fn: a block's scale, rounding into 8 bits, and widening to 16. A word holds four values, the
// first in its lowest byte. jax_flashattn/_ops/quantize/portable.py gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include "arch/element.cuh"

namespace jfa::e4m3 {

constexpr float kMax = 448.0f;

// Under the smallest scale a subnormal float still rounds to 0, so flushing it changes nothing. kMax times
// the largest is finite.
constexpr float kSmallestScale = 0x1p-116f;
constexpr float kLargestScale = 0x1.249248p119f;

// The scale of a block whose largest magnitude, leaving out NaN as fmaxf does, is `largest`.
__device__ inline float scale_for(float largest) {
  return fminf(fmaxf(__fmul_rn(largest, 1.0f / kMax), kSmallestScale), kLargestScale);
}

// What multiplies the block's values before they are packed: 1 / scale, correctly rounded. This is __frcp_rn
// without its call for extreme exponents, which no scale has.
__device__ inline float inverse_of(float scale) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
  return fmaf(estimate, fmaf(-scale, estimate, 1), estimate);
}

// `pack` for GPUs that lack the instruction. Adding 2^20 times the value's power of two rounds it to three
// bits of mantissa, and leaves those and the leading one in the sum's lowest bits.
__device__ inline uint32_t round_by_adding(float x) {
  constexpr uint32_t kSmallestNormal = 121;  // Its exponent as a float32.
  const float magnitude = fminf(fabsf(x), kMax);
  const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, kSmallestNormal);
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(exponent + 20 << 23)) & 31;
  return x != x ? 0x7f : steps + 8 * (exponent - kSmallestNormal) | __float_as_uint(x) >> 24 & 0x80;
}

// Rounds to nearest even. Anything beyond kMax saturates, infinity too, and NaN stays NaN.
__device__ inline uint16_t pack(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, __NV_E4M3);
#else
  return round_by_adding(first) | round_by_adding(second) << 8;
#endif
}

__device__ inline uint32_t pack(float first, float second, float third, float fourth) {
  return pack(first, second) | static_cast<uint32_t>(pack(third, fourth)) << 16;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
template <class Element>
constexpr bool kWidensInHardware = std::is_same_v<Element, cutlass::half_t>;
#else
template <class Element>
constexpr bool kWidensInHardware = false;
#endif

// Bytes `First` and `Second` of `word` as a pair of Elements, exactly. Bytes 4 to 7 are those of `next`.
// Only the hardware's conversion keeps NaN: moving bits makes it 480.
template <class Element, int First, int Second>
__device__ uint32_t widen_pair(uint32_t word, uint32_t next = 0) {
  static_assert(kIs16Bit<Element> && 0 <= First && First < 8 && 0 <= Second && Second < 8);
  if constexpr (kWidensInHardware<Element>) {
    constexpr bool kIsHalfOfWord = First % 2 == 0 && Second == First + 1 && First < 4;
    const uint32_t bytes =
        kIsHalfOfWord ? word >> 8 * (First % 4) : __byte_perm(word, next, First | Second << 4);
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(bytes)));
    return pair;
  } else {
    // Each byte is extended by its sign, and shifted until its mantissa lines up with the Element's. That
    // is the value under the Element's exponent bias, which a power of two corrects, subnormals included.
    constexpr uint32_t kSign = 8,
                       kSelector = First | (First | kSign) << 4 | Second << 8 | (Second | kSign) << 12;
    uint32_t pair;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(word), "r"(next), "n"(kSelector));
    if constexpr (std::is_same_v<Element, cutlass::half_t>) {
      pair = pair << 7 & 0xbf80bf80;
      const __half2 value = __hmul2(reinterpret_cast<const __half2&>(pair), __float2half2_rn(0x1p8f));
      return reinterpret_cast<const uint32_t&>(value);
    } else {
      pair = pair << 4 & 0x87f087f0;
      const __nv_bfloat162 value =
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair), __float2bfloat162_rn(0x1p120f));
      return reinterpret_cast<const uint32_t&>(value);
    }
  }
}

// All four values of `word`, in order.
template <class Element>
__device__ uint2 widen(uint32_t word) {
  return make_uint2(widen_pair<Element, 0, 1>(word), widen_pair<Element, 2, 3>(word));
}

}  // namespace jfa::e4m3

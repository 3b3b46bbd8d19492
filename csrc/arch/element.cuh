// The 16-bit types that the tensor cores multiply.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/bfloat16.h>
#include <cutlass/half.h>

#include "runtime/dtype.h"

namespace jfa {

template <class Element>
constexpr bool kIs16Bit =
    std::is_same_v<Element, cutlass::half_t> || std::is_same_v<Element, cutlass::bfloat16_t>;

// The C++ type for a row's dtype.
template <DType Type>
  requires(Type == DType::kFloat16 || Type == DType::kBfloat16)
using ElementOf = std::conditional_t<Type == DType::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;

// Rounds two values into one register.
template <class Element>
__device__ uint32_t pack_pair(float low, float high) {
  static_assert(kIs16Bit<Element>);
  if constexpr (std::is_same_v<Element, cutlass::half_t>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

}  // namespace jfa

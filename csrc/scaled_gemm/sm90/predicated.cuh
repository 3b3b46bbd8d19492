// Loads and stores of global memory under a predicate. Around a plain one the compiler would branch.
#pragma once

#include <cstdint>

namespace jfa::scaled::sm90 {

// Or zeros.
__device__ __forceinline__ uint4 load_if(bool condition, const void* from) {
  uint4 vector{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
               : "l"(from), "r"(unsigned(condition)));
  return vector;
}

__device__ __forceinline__ void store_if(bool condition, void* to, uint4 vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w), "r"(unsigned(condition)));
}

__device__ __forceinline__ void store_if(bool condition, void* to, uint2 vector) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(to),
               "r"(vector.x), "r"(vector.y), "r"(unsigned(condition)));
}

__device__ __forceinline__ void store_if(bool condition, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to), "f"(value),
               "r"(unsigned(condition)));
}

}  // namespace jfa::scaled::sm90

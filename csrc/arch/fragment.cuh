// Matrices held in registers, as the tensor cores lay them out. A warp has 16 rows. Each of its threads has
// two of them, 8 apart, and two adjacent columns of every 8; the four threads of a quad share their rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/element.cuh"

namespace jfa {

constexpr int kWarpThreads = 32;
constexpr int kWarpRows = 16;
constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarpThreads; }

// The same, read anew each time. The compiler then cannot compute an address from it ahead of a main loop,
// and hold that in a register which the loop needs.
__device__ inline unsigned fresh_lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The shuffle tells the compiler that the warp agrees on the value, so that it can use uniform registers.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
__device__ inline int warp_index() { return warp_uniform(threadIdx.x / kWarpThreads); }

// Where this thread's row r (0 or 1) and column c (0 to Columns / 4 - 1) lie in the warp's matrix.
__device__ inline int fragment_row(int r) { return lane_index() / 4 + 8 * r; }
__device__ inline int fragment_column(int c) { return lane_index() % 4 * 2 + c / 2 * 8 + c % 2; }

// This thread's share of a float32 matrix, indexed (r, c).
template <int Columns>
struct Fragment {
  static_assert(Columns % 8 == 0);
  static constexpr int kColumns = Columns / 4;
  float values[2 * kColumns];

  __device__ float& operator()(int r, int c) { return values[c / 2 * 4 + r * 2 + c % 2]; }
  __device__ float operator()(int r, int c) const { return values[c / 2 * 4 + r * 2 + c % 2]; }

  // Calls f(value, r, c), unrolled so that the values stay in registers.
  template <class F>
  __device__ __forceinline__ void for_each(F f) {
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) f(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }
};

// The same share in 16 bits, which is also the layout of a product's left operand. Word 2j + r holds row r's
// pair of columns 8j to 8j + 7.
template <class Element, int Columns>
struct PackedFragment {
  uint32_t words[Columns / 4];

  __device__ void assign(const Fragment<Columns>& from) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      words[i] = pack_pair<Element>(from.values[2 * i], from.values[2 * i + 1]);
    }
  }
};

// atomicAdd, without waiting for the old value.
__device__ __forceinline__ void add_atomically(float* sum, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(value) : "memory");
}

// As a predicate: around the above the compiler would branch.
__device__ __forceinline__ void add_atomically_if(bool condition, float* sum, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1; }" ::"l"(sum),
      "f"(value), "r"(unsigned(condition)));
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// Transposes the 4 x 4 matrix of which each thread of a quad has a row.
__device__ inline uint4 quad_transpose(uint4 words) {
  auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = threadIdx.x & distance;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

// One store to global memory. The compiler splits some plain assignments into stores of 4 bytes.
__device__ __forceinline__ void store_vector(void* to, uint4 vector) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(vector.x), "r"(vector.y),
               "r"(vector.z), "r"(vector.w));
}

__device__ __forceinline__ void store_vector(void* to, float2 vector) {
  asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(vector.x), "f"(vector.y));
}

// Writes the first `width` columns (a multiple of 8; 0 to skip the row) of one row per quad to global memory,
// 16 bytes a thread. word(j) is this thread's pair of columns 8j to 8j + 7. By a whole warp.
template <int Columns, class Element, class Word>
__device__ __forceinline__ void store_words(Element* row, int width, Word word) {
  const int first = lane_index() % 4 * 8;
#pragma unroll
  for (int j = 0; j < Columns / 8; j += 4) {
    const uint4 vector = quad_transpose({word(j), word(j + 1), word(j + 2), word(j + 3)});
    if (first + 8 * j < width) store_vector(row + first + 8 * j, vector);
  }
}

}  // namespace jfa

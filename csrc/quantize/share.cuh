// A thread's share of a block, in its registers.
#pragma once

#include "arch/float8.cuh"
#include "arch/fragment.cuh"
#include "quantize/params.h"

namespace jfa::quantize::sm80 {

// Where a block lies in x, and its true size.
struct Block {
  int64_t first;   // The index of its first value.
  int64_t stride;  // From one of its rows to the next.
  unsigned rows, row_runs;
  int64_t first_transposed;

  // A number past the last block gives an empty one.
  __device__ Block(const Params& p, unsigned number) : stride(int64_t{p.h} * p.c) {
    const unsigned across = p.blocks_across(), down = p.blocks_down();
    const int column = number % across * p.columns, h = number / across % p.h;
    const int row = number / across / p.h % down * p.rows;
    const int64_t a = number / across / p.h / down;
    first = (a * p.r + row) * stride + int64_t{h} * p.c + column;
    first_transposed = (a * p.c + column) * p.r + row;
    rows = a < p.a ? smaller(p.rows, p.r - row) : 0;
    row_runs = smaller(p.columns, p.c - column) / kRun;
  }

  // The index of a run's first value, or -1 if the block has no such run.
  __device__ int64_t index(unsigned row, unsigned run) const {
    return row < rows && run < row_runs ? first + row * stride + run * kRun : -1;
  }

  // Likewise, with the runs counted row by row.
  __device__ int64_t index(unsigned run) const { return index(run / row_runs, run % row_runs); }
};

template <DType Type>
class Share {
 public:
  // Run i is the one at index(i), or zeros if that is -1.
  template <class Index>
  __device__ __forceinline__ Share(const void* x, Index index) {
#pragma unroll
    for (int i = 0; i < kThreadRuns; ++i) {
      const int64_t at = index(i);
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        vectors_[i][v] = at < 0 ? uint4{} : __ldg(static_cast<const uint4*>(x) + (at >> 3) * kVectors + v);
    }
  }

  __device__ __forceinline__ float largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < kThreadRuns * kRun; ++i) result = fmaxf(result, fabsf(value(i / kRun, i % kRun)));
    return result;
  }

  __device__ __forceinline__ uint2 packed_run(int run, float inverse) const {
    return pack([&](int j) { return value(run, j) * inverse; });
  }

  // The j-th value of every run.
  __device__ __forceinline__ uint2 packed_column(int j, float inverse) const {
    static_assert(kThreadRuns == kRun);
    return pack([&](int run) { return value(run, j) * inverse; });
  }

  template <class Index>
  __device__ __forceinline__ void store(uint8_t* qvalue, float inverse, Index index) const {
#pragma unroll
    for (int i = 0; i < kThreadRuns; ++i) {
      if (const int64_t at = index(i); at >= 0)
        *reinterpret_cast<uint2*>(qvalue + at) = packed_run(i, inverse);
    }
  }

 private:
  static_assert(kRun == 8);
  static constexpr int kVectors = Type == DType::kFloat32 ? 2 : 1;  // Of 16 bytes, in a run.

  template <class F>
  __device__ __forceinline__ static uint2 pack(F f) {
    return {e4m3::pack(f(0), f(1), f(2), f(3)), e4m3::pack(f(4), f(5), f(6), f(7))};
  }

  __device__ __forceinline__ float value(int run, int j) const {
    const uint32_t* words = &vectors_[run][0].x;
    if constexpr (Type == DType::kFloat32) {
      return __uint_as_float(words[j]);
    } else {
      return float(ElementOf<Type>::bitcast(uint16_t(words[j / 2] >> j % 2 * 16)));
    }
  }

  uint4 vectors_[kThreadRuns][kVectors];
};

// The maximum over each `team` adjacent threads, a power of two. By the whole CTA, and at most once.
__device__ inline float team_max(float x, int team) {
  for (int distance = 1; distance < smaller(team, kWarpThreads); distance *= 2)
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, distance));
  if (team <= kWarpThreads) return x;
  __shared__ float maxima[kThreads / kWarpThreads];
  if (lane_index() == 0) maxima[threadIdx.x / kWarpThreads] = x;
  __syncthreads();
  const int first = (threadIdx.x & -team) / kWarpThreads;
  for (int warp = 0; warp < team / kWarpThreads; ++warp) x = fmaxf(x, maxima[first + warp]);
  return x;
}

}  // namespace jfa::quantize::sm80

// A thread's share of a block, in its registers.
#pragma once

#include "arch/float8.cuh"
#include "arch/fragment.cuh"
#include "quantize/params.h"

namespace jfa::quantize {

// Where a block lies in x, and its true size.
struct Block {
  int64_t first;   // The index of its first value.
  int64_t stride;  // From one of its rows to the next.
  unsigned rows, row_runs;
  int64_t first_transposed;

  // A number past the last block gives an empty one.
  __device__ Block(const Params& p, unsigned number) : stride(int64_t{p.h} * p.c) {
    const unsigned across = p.blocks_across, down = p.blocks_down;
    const int column = number % across * p.columns, h = number / across % p.h;
    const int row = number / across / p.h % down * p.rows;
    const int64_t a = number / across / p.h / down;
    first = (a * p.r + row) * stride + int64_t{h} * p.c + column;
    first_transposed = (a * p.c + column) * p.r + row;
    rows = a < p.a ? smaller(p.rows, p.r - row) : 0;
    row_runs = smaller(p.columns, p.c - column) / kRun;
  }
};

// Where a thread's runs start in x, or -1 for those that the block lacks.
template <int Runs>
struct Places {
  int64_t indices[Runs];

  // The block's runs `first`, `first` + `step` and so on, counted row by row.
  __device__ __forceinline__ Places(const Block& block, unsigned first, unsigned step)
      : Places(block, first / block.row_runs, first % block.row_runs, step / block.row_runs,
               step % block.row_runs) {}

  // Likewise, with both given as rows and runs.
  __device__ __forceinline__ Places(const Block& block, unsigned row, unsigned run, unsigned down,
                                    unsigned across) {
#pragma unroll
    for (int64_t& index : indices) {
      index = row < block.rows && run < block.row_runs ? block.first + row * block.stride + run * kRun : -1;
      row += down, run += across;
      if (across > 0 && run >= block.row_runs) ++row, run -= block.row_runs;
    }
  }
};

template <DType Type, int Runs>
class Share {
 public:
  // A missing run is zeros.
  __device__ __forceinline__ Share(const void* x, const Places<Runs>& places) {
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      const int64_t at = places.indices[i];
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        vectors_[i][v] = at < 0 ? uint4{} : __ldg(static_cast<const uint4*>(x) + (at >> 3) * kVectors + v);
    }
  }

  // The largest magnitude that is not NaN.
  __device__ __forceinline__ float largest() const {
    if constexpr (Type == DType::kFloat32) {
      float result = 0;
#pragma unroll
      for (int i = 0; i < Runs * kRun; ++i) result = fmaxf(result, fabsf(value(i / kRun, i % kRun)));
      return result;
    } else {
      using Pair = std::conditional_t<Type == DType::kFloat16, __half2, __nv_bfloat162>;
      Pair result{};
#pragma unroll
      for (int i = 0; i < Runs * kRun / 2; ++i)
        result = __hmax2(result, __habs2(reinterpret_cast<const Pair*>(vectors_)[i]));
      return fmaxf(__low2float(result), __high2float(result));
    }
  }

  __device__ __forceinline__ uint2 packed_run(int run, float inverse) const {
    return pack([&](int j) { return value(run, j) * inverse; });
  }

  // The j-th value of every run.
  __device__ __forceinline__ uint2 packed_column(int j, float inverse) const {
    static_assert(Runs == kRun);
    return pack([&](int run) { return value(run, j) * inverse; });
  }

  __device__ __forceinline__ void store(uint8_t* qvalue, float inverse, const Places<Runs>& places) const {
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      if (const int64_t at = places.indices[i]; at >= 0)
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

  uint4 vectors_[Runs][kVectors];
};

// The maximum over each `team` adjacent threads, a power of two. By the whole CTA, and at most once.
__device__ inline float team_max(float x, int team) {
#pragma unroll 1
  for (int distance = 1; distance < smaller(team, kWarpThreads); distance *= 2)
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, distance));
  if (team <= kWarpThreads) return x;
  __shared__ float maxima[kThreads / kWarpThreads];
  if (lane_index() == 0) maxima[threadIdx.x / kWarpThreads] = x;
  __syncthreads();
  const int first = (threadIdx.x & -team) / kWarpThreads;
#pragma unroll 1
  for (int warp = 0; warp < team / kWarpThreads; ++warp) x = fmaxf(x, maxima[first + warp]);
  return x;
}

}  // namespace jfa::quantize

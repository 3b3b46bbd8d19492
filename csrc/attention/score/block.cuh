// A block of scores, as one thread sees it.
#pragma once

#include "arch/fragment.cuh"
#include "attention/schedule/tile.h"

namespace jfa::attention {

// Where a thread's scores lie in the problem. `Transposed` blocks, the backward's, have keys as rows.
template <int Columns, bool Transposed>
struct Block {
  const Problem& problem;
  const Tile& tile;
  int rows[2];
  int query_heads[2];  // Each row's query head, among those of its KV head.
  int first_column;

  __device__ int row_count() const { return Transposed ? problem.keys : problem.queries; }
  __device__ int column_count() const { return Transposed ? problem.queries : problem.keys; }
  __device__ int column(int c) const { return first_column + fragment_column(c); }

  // Indices into [B, H] and [B, H, G].
  __device__ int64_t kv_head() const { return int64_t{tile.batch} * problem.kv_heads + tile.kv_head; }
  __device__ int64_t head(int r) const { return kv_head() * problem.heads_per_kv + query_heads[r]; }

  template <class T>
  __device__ T row_value(const T* values, int r) const {
    return __ldg(values + min(unsigned(rows[r]), row_count() - 1));
  }
};

// One value per column of a block. The warp loads each once, and shuffles it to the threads that need it.
template <class T, int Columns>
class ColumnValues {
 public:
  template <bool Transposed>
  __device__ __forceinline__ void load(const T* values, const Block<Columns, Transposed>& block) {
    load_with([&](unsigned column) { return __ldg(values + column); }, block);
  }

  // A column outside the array gets the value of one inside.
  template <class ValueOf, bool Transposed>
  __device__ __forceinline__ void load_with(ValueOf value_of, const Block<Columns, Transposed>& block) {
#pragma unroll
    for (int i = 0; i * kWarpThreads < Columns; ++i) {
      const unsigned column = block.first_column + i * kWarpThreads + lane_index();
      loaded_[i] = value_of(min(column, block.column_count() - 1));
    }
  }

  __device__ __forceinline__ void store(T* values) const {
    static_assert(Columns % kWarpThreads == 0);
#pragma unroll
    for (int i = 0; i < Columns / kWarpThreads; ++i) values[i * kWarpThreads + lane_index()] = loaded_[i];
  }

  __device__ T operator()(int c) const {
    return __shfl_sync(kWholeWarp, loaded_[c / 8], fragment_column(c % 8));
  }

 private:
  T loaded_[divide_up(Columns, kWarpThreads)];
};

// The same from shared memory. A load from there has a long latency while WGMMA reads its operands, so the
// first `Ahead` pairs, as many as there are registers for, are read well before they are needed.
template <class T, int Ahead>
class SharedColumnValues {
 public:
  __device__ explicit SharedColumnValues(const T* values)
      : pairs_(reinterpret_cast<const Pair*>(values) + lane_index() % 4) {
#pragma unroll
    for (int j = 0; j < Ahead; ++j) ahead_[j] = pairs_[4 * j];
  }

  __device__ T operator()(int c) const {
    const Pair pair = c / 2 < Ahead ? ahead_[c / 2] : pairs_[c / 2 * 4];
    return c % 2 ? pair.y : pair.x;
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, float>, float2, uint2>;

  const Pair* pairs_;
  Pair ahead_[larger(Ahead, 1)];
};

}  // namespace jfa::attention

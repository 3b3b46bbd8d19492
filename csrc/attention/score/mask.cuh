// Which scores of a block are visible, as one bit per register.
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
#pragma unroll
    for (int i = 0; i * kWarpThreads < Columns; ++i) {
      const unsigned column = block.first_column + i * kWarpThreads + lane_index();
      loaded_[i] = __ldg(values + min(column, block.column_count() - 1));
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

template <int Columns>
class Visibility {
 public:
  // Everything is visible.
  Visibility() = default;

  // What the band and the segment ids allow.
  template <bool Transposed>
  __device__ explicit Visibility(const Block<Columns, Transposed>& block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range seen = block.tile.band.seen_by(block.rows[r]);
      bits_[r] = columns_before(seen.end - block.column(0)) & ~columns_before(seen.begin - block.column(0));
    }
    if (block.tile.compare_segments) hide_other_segments(block);
  }

  __device__ bool operator()(int r, int c) const { return bits_[r] & Bits{1} << c; }
  __device__ void hide_if(bool hidden, int r, int c) {
    if (hidden) bits_[r] &= ~(Bits{1} << c);
  }

  __device__ __forceinline__ void apply(Fragment<Columns>& scores) const {
    scores.for_each([&](float& score, int r, int c) { score = (*this)(r, c) ? score : -INFINITY; });
  }

 private:
  static_assert(Columns < 256);
  using Bits = std::conditional_t<(Columns > 128), uint64_t, uint32_t>;

  // This thread's columns that lie less than `distance` past its first. They come in pairs, 8 apart.
  __device__ static Bits columns_before(int distance) {
    distance = clamped(distance, 0, Columns);
    return (uint64_t{1} << (distance / 8 * 2 + min(distance % 8, 2))) - 1;
  }

  template <bool Transposed>
  __device__ __forceinline__ void hide_other_segments(const Block<Columns, Transposed>& block) {
    const Problem& problem = block.problem;
    const int32_t* queries = problem.query_segments + block.kv_head() * problem.queries;
    const int32_t* keys = problem.key_segments + block.kv_head() * problem.keys;
    const int32_t* row_ids = Transposed ? keys : queries;
    const int32_t own[2] = {block.row_value(row_ids, 0), block.row_value(row_ids, 1)};
    ColumnValues<int32_t, Columns> ids;
    ids.load(Transposed ? queries : keys, block);
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) {
      const int32_t id = ids(c);
      hide_if(id != own[0], 0, c);
      hide_if(id != own[1], 1, c);
    }
  }

  Bits bits_[2] = {~Bits{0}, ~Bits{0}};
};

}  // namespace jfa::attention

// Dropout. Each query and each key has a random odd seed, and their product decides whether the pair is kept:
// one multiply, and the same pattern for any tiling and in both passes.
#pragma once

#include "attention/score/mask.cuh"

namespace jfa::attention {

enum class DropoutUse { kNever, kIfAsked, kAlways };

template <DropoutUse Use>
__device__ float dropout_gain(const Problem& problem) {
  return Use == DropoutUse::kNever ? 1 : __fdividef(1, 1 - problem.dropout_rate);
}

// The seeds of a block's rows r.
struct RowSeeds {
  uint32_t values[2];

  RowSeeds() = default;

  template <int Columns, bool Transposed>
  __device__ explicit RowSeeds(const Block<Columns, Transposed>& block) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      values[r] = block.row_value(Transposed ? of_keys(block) : of_queries(block, r), r);
  }

  template <class Block>
  __device__ static const uint32_t* of_keys(const Block& block) {
    return block.problem.dropout_columns + block.kv_head() * block.problem.keys;
  }
  template <class Block>
  __device__ static const uint32_t* of_queries(const Block& block, int r) {
    return block.problem.dropout_rows + block.head(r) * block.problem.queries;
  }
};

// One block's pattern. The columns' seeds may still be on their way, so make it well before it is used.
template <int Columns, DropoutUse Use, class ColumnSeeds = ColumnValues<uint32_t, Columns>>
class Dropout {
 public:
  // Loads all the seeds. make_block() runs only if there is dropout.
  template <class MakeBlock>
  __device__ __forceinline__ Dropout(const Problem& problem, MakeBlock make_block) : problem_(problem) {
    if (is_on()) load(make_block());
  }

  // Reads the columns' seeds from shared memory.
  __device__ Dropout(const Problem& problem, RowSeeds rows, const uint32_t* columns)
      : problem_(problem), rows_(rows), columns_(columns) {}

  __device__ bool is_on() const {
    return Use == DropoutUse::kIfAsked ? problem_.dropout_rows != nullptr : Use == DropoutUse::kAlways;
  }

  // Calls f(whether the pair is kept, r, c).
  template <class F>
  __device__ __forceinline__ void for_each(F f) const {
    const uint32_t threshold = problem_.dropout_rate * 0x1p32f;
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) {
      const uint32_t seed = columns_(c);
#pragma unroll
      for (int r = 0; r < 2; ++r) f(rows_.values[r] * seed >= threshold, r, c);
    }
  }

  __device__ __forceinline__ void apply(Fragment<Columns>& weights) const {
    if (is_on()) for_each([&](bool kept, int r, int c) { weights(r, c) = kept ? weights(r, c) : 0; });
  }

 private:
  template <bool Transposed>
  __device__ __forceinline__ void load(const Block<Columns, Transposed>& block) {
    rows_ = RowSeeds(block);
    columns_.load(Transposed ? RowSeeds::of_queries(block, 0) : RowSeeds::of_keys(block), block);
  }

  const Problem& problem_;
  RowSeeds rows_;
  ColumnSeeds columns_;
};

// Faster, for a kernel that has the columns' seeds put into shared memory.
template <int Columns>
struct alignas(16) StagedSeeds {
  uint32_t values[Columns];
};

template <int Columns, int PairsAhead>
using StagedDropout = Dropout<Columns, DropoutUse::kAlways, SharedColumnValues<uint32_t, PairsAhead>>;

}  // namespace jfa::attention

// Which scores of a block are visible, as one bit per register.
#pragma once

#include "attention/score/block.cuh"

namespace jfa::attention {

// Why a block may hold hidden scores. Most blocks have neither reason, and take no mask.
struct Edges {
  bool of_band;  // Or of the segments.
  bool of_mask;

  __device__ bool any() const { return of_band || of_mask; }
};

template <int Columns>
class Visibility {
 public:
  // Everything is visible.
  Visibility() = default;

  template <bool Transposed>
  __device__ __forceinline__ Visibility(const Block<Columns, Transposed>& block, Edges edges) {
    if (edges.of_mask) hide_masked(block);
    if (!edges.of_band) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range seen = block.tile.seen_by(block.rows[r]);
      bits_[r] &= columns_before(seen.end - block.column(0)) & ~columns_before(seen.begin - block.column(0));
    }
    if (block.tile.compare_segments) hide_other_segments(block);
  }

  // The thread's rows see these columns.
  __device__ __forceinline__ Visibility(const Range (&seen)[2], int first_column) {
    const int first = first_column + fragment_column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      bits_[r] = columns_before(seen[r].end - first) & ~columns_before(seen[r].begin - first);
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

  // The block need not line up with the mask's, so each 64 columns of a row come from two bitmaps. A pair
  // outside the arrays, which the band hides, reads some pair inside.
  template <bool Transposed>
  __device__ __forceinline__ void hide_masked(const Block<Columns, Transposed>& block) {
    constexpr int kSize = BlockMask::kSize, kWords = divide_up(Columns, kSize);
    const BlockMask& mask = block.problem.mask;
    const unsigned row_stride = Transposed ? mask.blocks.key_stride : mask.blocks.query_stride;
    const unsigned column_stride = Transposed ? mask.blocks.query_stride : mask.blocks.key_stride;
    const int shift = block.column(0) & kSize - 1, first = block.column(0) - shift;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r == 1) __syncwarp();  // Or ptxas would start more loads than there are registers for.
      const unsigned row = min(unsigned(block.rows[r]), block.row_count() - 1);
      const uint32_t* bitmaps = static_cast<const uint32_t*>(mask.blocks.data) + block.tile.mask_start +
                                block.query_heads[r] * mask.blocks.query_head_stride +
                                uint64_t{row / kSize} * row_stride;
      uint64_t words[kWords + 1];
#pragma unroll
      for (int i = 0; i <= kWords; ++i) {
        const unsigned column = min(unsigned(first + i * kSize), block.column_count() - 1);
        const unsigned bitmap =
            min(__ldg(bitmaps + uint64_t{column / kSize} * column_stride), mask.bitmap_count - 1);
        words[i] = __ldg(mask.bitmaps + row % kSize + uint64_t{bitmap} * unsigned(mask.bitmap_stride));
      }
      bits_[r] = 0;
#pragma unroll
      for (int i = 0; i * 32 < Columns; ++i) {
        const uint64_t from_own = words[i / 2] >> shift | words[i / 2 + 1] << 1 << (kSize - 1 - shift);
        bits_[r] |= Bits{own_columns(from_own >> i % 2 * 32)} << 8 * i;
      }
    }
  }

  // Keeps the first two of every 8 bits. The product moves those four pairs side by side into its top byte.
  __device__ static uint32_t own_columns(uint32_t bits) { return (bits & 0x03030303) * 0x01041040 >> 24; }

  Bits bits_[2] = {~Bits{0}, ~Bits{0}};
};

}  // namespace jfa::attention

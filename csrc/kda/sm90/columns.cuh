// A consumer's 64 columns of a state or of its gradient, and what it loads and stores along a scan.
//
// The columns are independent. They are kept in registers, transposed, so every product has its left operand
// in registers and no warp needs another's result. In each fragment a row is a value, and a column is a
// channel or a token. A thread's two rows stand for adjacent values, which make one word in 16 bits.
#pragma once

#include "kda/sm90/stages.cuh"
#include "kda/sm90/tf32.cuh"

namespace jfa::kda::sm90 {

using Tokens = Fragment<kChunk>;

template <int Count>
__device__ __forceinline__ Fragment<Count> scaled(Fragment<Count> x, const float* factors) {
  x.for_each([&](float& value, int, int c) { value *= factors[fragment_column(c)]; });
  return x;
}

// A chunk's inverse as a sum of two TF32 parts. When keys repeat, so do its entries, and rounding errors
// would add up.
using Inverse = Tile<2 * kChunk>;

// Gives E or Y. Meanwhile `issue` may issue `Others` more products.
template <int Others = 0, class Issue>
__device__ __forceinline__ Tokens solve(const Inverse& inverse, const Tokens& x, Issue issue) {
  LeftOperand left(x);
  Fragment<2 * kChunk> parts;
  issue_tf32(parts, left, inverse, false);
  issue();
  wait_wgmma<Others>(parts);
  Tokens solved;
  solved.for_each([&](float& sum, int r, int c) { sum = parts(r, c) + parts(r, Tokens::kColumns + c); });
  return solved;
}

template <class Traits>
struct Columns {
  using Element = typename Traits::Element;
  using Values = typename Traits::Values;
  using Chunk = sm90::Chunk<typename Traits::Config>;
  static constexpr int kDim = Traits::kDim;
  using State = Fragment<kDim>;

  int value;           // This thread's first.
  bool is_transition;  // These are columns of M, which starts as the identity and has no values.
  State state{};

  // These two move one number at a time. A vector of both rows would tie the state to registers in another
  // order than WGMMA's, and every step would then copy it.
  __device__ __forceinline__ void start(const Piece& piece) {
    if (is_transition) {
      state.for_each([&](float& x, int r, int c) { x = fragment_column(c) == value + r; });
    } else if (const float* first = piece.first) {
      state.for_each([&](float& x, int r, int c) { x = first[fragment_column(c) * kDim + value + r]; });
    }
  }

  __device__ __forceinline__ void finish(const Piece& piece) {
    if (float* last = is_transition ? piece.transition : piece.last)
      state.for_each([&](float x, int r, int c) { last[fragment_column(c) * kDim + value + r] = x; });
  }

  __device__ __forceinline__ Tokens load_tokens(Values& values) const {
    Tokens tokens;
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c) {
      const float2 pair = unpack_pair<Element>(is_transition ? 0 : word_of(values, c));
      tokens(0, c) = pair.x, tokens(1, c) = pair.y;
    }
    return tokens;
  }

  __device__ __forceinline__ void store_tokens(Values& values, const Tokens& tokens) const {
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c)
      word_of(values, c) = pack_pair<Element>(tokens(0, c), tokens(1, c));
    cutlass::arch::fence_view_async_shared();
  }

  __device__ __forceinline__ void save_tokens(const Chunk& chunk, float* array, const Tokens& tokens) const {
    constexpr int kRowWords = kBoxWidth / 2;
    const int first_row = (chunk.is_first_of_pair() ? 0 : kChunk) + column_of(fragment_column(0));
    uint32_t* rows = chunk.saved_tokens(array) + (value / kBoxWidth * kPair + first_row) * kRowWords;
#pragma unroll
    for (int c = 0; c < Tokens::kColumns; ++c) {
      const auto [high, low] = split_pair(tokens(0, c), tokens(1, c));
      uint32_t* to = rows + c * kRowWords + (value / 2 % kRowWords ^ 4 * c);
      to[0] = high, to[kPair * kDim / 2] = low;
    }
  }

  // In bfloat16 whatever the inputs are, for its range. These enter no sum that cancels.
  __device__ __forceinline__ void save_state(const Chunk& chunk, uint32_t* array) const {
    const auto word = [&](int c) { return pack_pair<bfloat16_t>(state(0, c), state(1, c)); };
    uint32_t* first = chunk.saved_state(array) + state_word<kDim>(fragment_column(0), value);
#pragma unroll
    for (int c = 0; c < State::kColumns; c += 2)
      store_whole(first + state_word<kDim>(4 * c, 0), uint2{word(c), word(c + 1)});
  }

 private:
  __device__ uint32_t& word_of(Values& values, int c) const {
    const unsigned column = value % Traits::kValues;
    Element* first = values.vector(fragment_column(c % 2), column / 8 * 8) + column % 8;
    return reinterpret_cast<uint32_t&>(first[c / 2 * 8 * kBoxWidth]);  // The swizzle repeats every 8 rows.
  }
};

}  // namespace jfa::kda::sm90

// Where a chunk lies in the arrays, and what the Hopper kernels hand each other for it.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "kda/sm80/chunk.cuh"
#include "kda/sm80/tf32.cuh"
#include "kda/sm90/saved.h"

namespace jfa::kda::sm90 {

using namespace jfa::sm90;
using cutlass::bfloat16_t;
using sm80::store_whole, sm80::tf32_part, sm80::unpack_pair;

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr int kDim = Entry::kRow.key_dim;
  static_assert(kDim == 64 || kDim == 128, "A warpgroup takes 64 values or channels.");
  static_assert(kChunk == kWarpThreads,
                "A lane stands for a token, and a chunk of floats fills a swizzled row.");
};

template <class Shared>
__device__ Shared& shared_memory() {
  extern __shared__ __align__(1024) char aligned_shared_bytes[];
  return *reinterpret_cast<Shared*>(aligned_shared_bytes);
}

// The tensor cores drop the low 13 bits of a TF32 operand. A factor of this adds 0.36 to 0.72 units in the
// last place, which makes that nearly a rounding, and leaves alone what is exact.
constexpr float kRoundsToTf32 = 1.f + 0.72f / 2048;
__device__ inline float for_tf32(float x) { return x * kRoundsToTf32; }

// Two numbers as the sums of two bfloat16 parts, which have 16 bits of precision.
struct SplitPair {
  uint32_t high, low;
};

__device__ inline SplitPair split_pair(float first, float second) {
  const uint32_t high = pack_pair<bfloat16_t>(first, second);
  const float2 rounded = unpack_pair<bfloat16_t>(high);
  return {high, pack_pair<bfloat16_t>(first - rounded.x, second - rounded.y)};
}

// In a fragment of a pair's tokens, each thread has a run of 8 adjacent tokens of either chunk. This gives
// the column of a token, and equally the token of a column.
__device__ inline unsigned column_of(unsigned token) {
  return (token & 0b100001) | (token >> 2 & 0b110) | (token << 2 & 0b11000);
}

// Where a saved state has a channel's word for an even value and the next. The words lie as [D / 8, D / 2,
// 8], so that the warps that write and read move whole lines.
template <int Dim>
__device__ unsigned state_word(unsigned channel, unsigned value) {
  return channel / 8 * (Dim * 4) + value * 4 + channel % 8;
}

// One chunk of one head, and the tokens after it. Those beyond the row's end count as zeros, which leave the
// state and every gradient alone.
template <class Config>
class Chunk {
  static constexpr int kDim = Config::kDim;

 public:
  __device__ Chunk(const Params& p, int batch, int head, int index)
      : p_(p),
        head_(head),
        count_(p.length - index * kChunk),
        first_token_(int64_t{batch} * p.length + index * kChunk),
        index_((int64_t{batch} * p.heads + head) * (2 * pairs(p)) + index) {}

  __device__ bool has(int token) const { return token < count_; }
  __device__ bool is_first_of_pair() const { return index_ % 2 == 0; }

  // Entry `column` of a token in an array [B, T, H, Width].
  template <class T, int Width = kDim>
  __device__ T* at(const void* array, int token, int column = 0) const {
    return address<T, Width>(array, p_.heads, head_, token, column);
  }

  // Likewise in q or k.
  template <class T>
  __device__ T* key_at(const void* array, int token, int column) const {
    return address<T, kDim>(array, p_.key_heads, head_ / p_.group, token, column);
  }

  template <class Value>
  __device__ Value load(const void* from, int token) const {
    return has(token) ? __ldg(static_cast<const Value*>(from)) : Value{};
  }

  // Of an array [B, T, H].
  __device__ float scalar(const float* array, int token) const {
    return load<float>(at<float, 1>(array, token), token);
  }

  template <class T, int Width = kDim, class Value>
  __device__ void store(void* array, int token, int column, Value value) const {
    T* to = at<T, Width>(array, token, column);
    if (has(token)) store_whole(to, value);
  }

  __device__ ChunkMatrices* matrices() const {
    return reinterpret_cast<ChunkMatrices*>(p_.matrices) + index_;
  }

  // The pair's part of `errors` or `solved_d_u`: the image of two SharedMatrix<bfloat16_t, kPair, kDim>,
  // the high parts and the low. A token's row is its column_of().
  __device__ uint32_t* saved_tokens(float* array) const {
    return reinterpret_cast<uint32_t*>(array) + index_ / 2 * (kPair * kDim);
  }

  // The pair's part of `states` or `d_states`.
  __device__ uint32_t* saved_state(uint32_t* array) const { return array + index_ / 2 * (kDim * kDim / 2); }

 private:
  template <class T, int Width>
  __device__ T* address(const void* array, int heads, int head, int token, int column) const {
    T* first = static_cast<T*>(const_cast<void*>(array)) + ((first_token_ * heads + head) * Width + column);
    const int token_bytes = heads * (Width * sizeof(T));
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + int64_t{token} * token_bytes);
  }

  const Params& p_;
  int head_;
  int count_;
  int64_t first_token_;  // Counts [B, T].
  int64_t index_;        // Counts [B, H, pairs, 2].
};

}  // namespace jfa::kda::sm90

// Where a chunk lies in the arrays.
#pragma once

#include <cute/numeric/int.hpp>

#include "arch/element.cuh"
#include "arch/fragment.cuh"
#include "kda/params.h"
#include "kda/rows.h"

namespace jfa::kda::sm80 {

// `Entry::kRow` is the row of kernels.cmake.
template <class Entry>
struct Config {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr int kDim = Entry::kRow.key_dim;
  static_assert(sizeof(Element) == 2, "Pairs of elements travel as 32-bit words.");
  static_assert(kDim == 64 || kDim == 128,
                "A scan's CTA takes 64 values, and Matrices has 128 threads for channels.");
  static_assert(kChunk == kWarpThreads, "A lane stands for a token, in beta and in the inverses.");
};

template <class Shared>
__device__ Shared& shared_memory() {
  extern __shared__ __align__(16) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

template <class Element>
__device__ float2 unpack_pair(uint32_t word) {
  return {float(Element::bitcast(word & 0xffff)), float(Element::bitcast(word >> 16))};
}

// In one instruction. A plain assignment of a vector is split into its members.
template <class Value>
__device__ void store_whole(void* to, Value value) {
  using Bits = cute::uint_bit_t<8 * sizeof(Value)>;
  Bits bits;
  memcpy(&bits, &value, sizeof(bits));
  *static_cast<Bits*>(to) = bits;
}

// One chunk of one head. The last of a sequence is padded with zeros, which leave the state and every
// gradient alone.
template <class Config>
class Chunk {
  static constexpr int kDim = Config::kDim;

 public:
  __device__ Chunk(const Params& p, int batch, int head, int index)
      : p_(p),
        count_(smaller(kChunk, p.length - index * kChunk)),
        first_token_((int64_t{batch} * p.length + index * kChunk) * p.heads + head),
        first_key_((int64_t{batch} * p.length + index * kChunk) * p.key_heads + head / p.group),
        index_((int64_t{batch} * p.heads + head) * p.chunks() + index) {}

  // For a grid with a CTA for each chunk. Heads come first, as they do in memory.
  __device__ static Chunk of_cta(const Params& p) {
    const int row = blockIdx.x / p.heads;
    return {p, row / p.chunks(), int(blockIdx.x % p.heads), row % p.chunks()};
  }

  __device__ bool has(int token) const { return token < count_; }

  // Entry `column` of a token in an array [B, T, H, Width]. Padding gets the last token's, so that no load
  // needs a branch; the caller puts zeros in its place.
  template <class T, int Width = kDim>
  __device__ const T* source(const void* array, int token, int column = 0) const {
    return address<const T, Width>(array, smaller(token, count_ - 1), column);
  }

  // Likewise in q or k.
  template <class T>
  __device__ const T* key_source(const void* array, int token, int column) const {
    return static_cast<const T*>(array) + (first_key_ * kDim + column) +
           smaller(token, count_ - 1) * (p_.key_heads * kDim);
  }

  // Likewise to write. Padding writes nothing.
  template <class T, int Width = kDim, class Value>
  __device__ void store(void* array, int token, int column, Value value) const {
    T* to = address<T, Width>(array, token, column);
    if (has(token)) store_whole(to, value);
  }

  // A padding token gets the last token's, which has no effect, since its key is 0.
  __device__ float beta(int token) const { return *source<float, 1>(p_.beta, token); }

  __device__ float* matrix(Matrix which) const {
    return p_.matrices + (index_ * kMatrices + which) * (kChunk * kChunk);
  }

  // A token's entries in `errors` or `solved_d_u`, which hold the padding too.
  __device__ float* workspace_row(float* array, int token) const {
    return array + index_ * (kChunk * kDim) + token * kDim;
  }

  // The words of an even channel and the next, for an even value and the next, in `states` or `d_states`.
  // They lie as [D / 8, D / 2, 8], so that both the warp that writes and the one that reads move whole lines.
  __device__ uint2* state_words(uint32_t* array, unsigned channel, unsigned value) const {
    return reinterpret_cast<uint2*>(array + index_ * (kDim * kDim / 2) +
                                    (channel / 8 * (kDim * 4) + value * 4 + channel % 8));
  }

 private:
  template <class T, int Width, class Void>
  __device__ T* address(Void* array, int token, int column) const {
    return static_cast<T*>(array) + (first_token_ * Width + column) + token * (p_.heads * Width);
  }

  const Params& p_;
  int count_;
  int64_t first_token_;  // Counts [B, T, H].
  int64_t first_key_;    // Counts [B, T, key_heads].
  int64_t index_;        // Counts [B, H, chunks].
};

}  // namespace jfa::kda::sm80

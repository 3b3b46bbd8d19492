// One step's worth of one operand: its layout in shared memory, and the copies that bring it there.
#pragma once

#include "arch/sm80/mma.cuh"
#include "runtime/host_device.h"

namespace jfa::grouped::sm80 {

using namespace jfa::sm80;

// A slab holds 32 terms of the sum for each of 128 vectors: rows of the output for lhs, columns for rhs.
constexpr int kSlabVectors = 128, kSlabTerms = 32;
constexpr int kCopyThreads = 256;  // Each copies two runs of a slab, 64 vectors apart.

// The first element of a run.
struct RunStart {
  int vector, term;
};

// `TermsAdjacent` says which way the operand lies in global memory. A slab keeps that order, since a copy
// moves whole runs, and ldmatrix transposes if need be.
template <class Element, bool TermsAdjacent>
class Slab;

template <class Element>
class Slab<Element, false> {
 public:
  __device__ static RunStart own_start() { return {int(threadIdx.x % 8 * 8), int(threadIdx.x / 8)}; }
  __device__ cute::uint128_t& own_run(int half) {
    return tile_.vector(threadIdx.x / 8, threadIdx.x % 8 * 8, 0, half * 64);
  }

  // 16 terms of the 16 vectors from `first + offset` on. Only `first` may differ between warps.
  template <Side Which>
  __device__ __forceinline__ Piece piece(int first, int offset, int term) const {
    return load_piece<Which>(tile_.columns(first), offset, term);
  }

 private:
  SharedMatrix<Element, kSlabTerms, kSlabVectors> tile_;
};

// A vector's terms fill only half a line of shared memory, so vectors v and v + 16 share one.
template <class Element>
class Slab<Element, true> {
 public:
  __device__ static RunStart own_start() {
    const int line = threadIdx.x / 8, run = threadIdx.x % 8;
    return {line / 16 * 32 + run / 4 * 16 + line % 16, run % 4 * 8};
  }
  __device__ cute::uint128_t& own_run(int half) {
    return tile_.vector(threadIdx.x / 8, threadIdx.x % 8 * 8, line_of(half * 64), 0);
  }

  template <Side Which>
  __device__ __forceinline__ Piece piece(int first, int offset, int term) const {
    const SharedOperand<decltype(tile_), false> operand{tile_, line_of(first), column_of(first)};
    return load_piece<Which>(operand, line_of(offset), column_of(offset) + term);
  }

 private:
  // For a multiple of 16.
  __device__ static int line_of(unsigned vector) { return vector / 32 * 16; }
  __device__ static int column_of(unsigned vector) { return vector / 16 % 2 * kSlabTerms; }

  SharedMatrix<Element, kSlabVectors / 2, 2 * kSlabTerms> tile_;
};

// This thread's part in filling one slab after another from a row-major matrix. What lies past the last
// vector or the last term is never read, and becomes zeros: it may be another group's, or nobody's.
template <class Element, bool TermsAdjacent>
class SlabCopier {
  using Target = Slab<Element, TermsAdjacent>;

 public:
  // `first` is the first term of the first vector, in a matrix of `width` columns.
  __device__ SlabCopier(const Element* first, int width, int vectors, int terms)
      : vector_stride_(TermsAdjacent ? width : 1), term_stride_(TermsAdjacent ? 1 : width) {
    const auto [vector, term] = Target::own_start();
    next_ = first + vector * vector_stride_ + term * term_stride_;
#pragma unroll
    for (int half = 0; half < 2; ++half) terms_[half] = vector + half * 64 < vectors ? terms - term : 0;
  }

  // Call it for `first_term` = 0, 32, 64 and so on.
  __device__ __forceinline__ void start(Target& slab, int first_term) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_copy(slab.own_run(half), next_ + half * 64 * vector_stride_, first_term < terms_[half]);
    }
    next_ += kSlabTerms * term_stride_;
  }

 private:
  const int64_t vector_stride_, term_stride_;
  const Element* next_;
  int terms_[2];  // Both bounds in one number, so that a copy costs one comparison.
};

}  // namespace jfa::grouped::sm80

// One operand's part of a stage: its layout in shared memory, and the copies that bring it there.
#pragma once

#include "arch/sm80/mma.cuh"
#include "runtime/host_device.h"

namespace jfa::grouped::sm80 {

using namespace jfa::sm80;

// It is 128 of MN by 32 of GEMM-K. MN is the output's rows for lhs, and its columns for rhs.
constexpr int kStageMn = 128, kStageK = 32;
constexpr int kCopyThreads = 256;  // Each copies two vectors of 16 bytes, 64 apart along MN.

// The first element of a vector.
struct VectorStart {
  int mn, at_k;
};

// `KMajor` says that the operand is contiguous along GEMM-K in global memory. A stage keeps that order, since
// a copy moves whole vectors, and ldmatrix transposes if need be.
template <class Element, bool KMajor>
class OperandStage;

template <class Element>
class OperandStage<Element, false> {
 public:
  __device__ static VectorStart own_start() { return {int(threadIdx.x % 8 * 8), int(threadIdx.x / 8)}; }
  __device__ cute::uint128_t& own_vector(int half) {
    return matrix_.vector(threadIdx.x / 8, threadIdx.x % 8 * 8, 0, half * 64);
  }

  // 16 x 16, from `first + offset` on along MN. Only `first` may differ between warps.
  template <Side Which>
  __device__ __forceinline__ Piece piece(int first, int offset, int at_k) const {
    return load_piece<Which>(matrix_.columns(first), offset, at_k);
  }

 private:
  SharedMatrix<Element, kStageK, kStageMn> matrix_;
};

// 32 of GEMM-K fill only half a line of shared memory, so `mn` and `mn + 16` share one.
template <class Element>
class OperandStage<Element, true> {
 public:
  __device__ static VectorStart own_start() {
    const int line = threadIdx.x / 8, vector = threadIdx.x % 8;
    return {line / 16 * 32 + vector / 4 * 16 + line % 16, vector % 4 * 8};
  }
  __device__ cute::uint128_t& own_vector(int half) {
    return matrix_.vector(threadIdx.x / 8, threadIdx.x % 8 * 8, line_of(half * 64), 0);
  }

  template <Side Which>
  __device__ __forceinline__ Piece piece(int first, int offset, int at_k) const {
    const SharedOperand<decltype(matrix_), false> operand{matrix_, line_of(first), column_of(first)};
    return load_piece<Which>(operand, line_of(offset), column_of(offset) + at_k);
  }

 private:
  // For a multiple of 16.
  __device__ static int line_of(unsigned mn) { return mn / 32 * 16; }
  __device__ static int column_of(unsigned mn) { return mn / 16 % 2 * kStageK; }

  SharedMatrix<Element, kStageMn / 2, 2 * kStageK> matrix_;
};

// This thread's part in filling one stage after another from a row-major matrix. What lies outside the tile
// is never read, and becomes zeros: it may belong to another group, or lie outside the buffer.
template <class Element, bool KMajor>
class OperandCopier {
  using Target = OperandStage<Element, KMajor>;

 public:
  // `first` is the tile's first element, in a matrix of `width` columns.
  __device__ OperandCopier(const Element* first, int width, int mn_size, int gemm_k)
      : mn_stride_(KMajor ? width : 1), k_stride_(KMajor ? 1 : width) {
    const auto [mn, at_k] = Target::own_start();
    next_ = first + mn * mn_stride_ + at_k * k_stride_;
#pragma unroll
    for (int half = 0; half < 2; ++half) k_limits_[half] = mn + half * 64 < mn_size ? gemm_k - at_k : 0;
  }

  // Call it for `first_gemm_k` = 0, 32, 64 and so on.
  __device__ __forceinline__ void start(Target& stage, int first_gemm_k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_copy(stage.own_vector(half), next_ + half * 64 * mn_stride_, first_gemm_k < k_limits_[half]);
    }
    next_ += kStageK * k_stride_;
  }

 private:
  const int64_t mn_stride_, k_stride_;
  const Element* next_;
  int k_limits_[2];  // Both bounds in one number, so that a copy costs one comparison.
};

}  // namespace jfa::grouped::sm80

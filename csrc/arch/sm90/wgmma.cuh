// Swizzled matrices in shared memory, and WGMMA: a warpgroup's asynchronous products over them.
#pragma once

// Not cute/tensor.hpp, which brings every architecture's atoms and takes much longer to parse.
#include <cute/arch/mma_sm90.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
// The unusual widths. CUTLASS's own switch for them also brings their traits, which triple the time to parse.
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "arch/fragment.cuh"
#include "arch/sm90/tma.h"
#include "runtime/host_device.h"

namespace jfa::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupWarps = 4;
constexpr int kWgmmaRows = 64;
constexpr int kMaxSharedBytes = 227 * 1024;

// A (rows, depth) matrix in shared memory. `Major` says which of the two is contiguous.
template <cute::GMMA::Major Major, class Tensor, int Depth>
struct SharedOperand {
  Tensor tensor;
};

// A row-major matrix, stored as TMA writes it: boxes of 64 columns one after another, each swizzled. The
// last box takes its whole room even if the matrix ends inside it.
template <class Element, int Rows, int Columns>
struct alignas(1024) SharedMatrix {
  static_assert(kIs16Bit<Element>);
  static_assert(Rows % 8 == 0 && Columns % 16 == 0);
  static constexpr int kBoxes = divide_up(Columns, kBoxWidth);
  Element boxes[kBoxes][Rows * kBoxWidth];

  // The 8 elements from a column that is a multiple of 8.
  __device__ Element* vector(unsigned row, unsigned column) {
    return &boxes[column / kBoxWidth][row * kBoxWidth + (column % kBoxWidth ^ row % 8 * 8)];
  }

  // The part-th Count rows, for a product that sums over the columns.
  template <int Count = Rows>
  __device__ auto rows(int part = 0) {
    using namespace cute;
    using View = Layout<Shape<Int<Count>, Shape<_64, Int<kBoxes>>>, Stride<_64, Stride<_1, Int<Rows * 64>>>>;
    return operand<GMMA::Major::K, View, Columns>(boxes[0] + part * Count * kBoxWidth);
  }

  // The part-th Count columns, for a product that sums over the rows.
  template <int Count = kBoxes * kBoxWidth>
  __device__ auto columns(int part = 0) {
    using namespace cute;
    using View =
        Layout<Shape<Shape<_64, Int<Count / 64>>, Int<Rows>>, Stride<Stride<_1, Int<Rows * 64>>, _64>>;
    return operand<GMMA::Major::MN, View, Rows>(boxes[part * (Count / kBoxWidth)]);
  }

 private:
  template <cute::GMMA::Major Major, class View, int Depth>
  __device__ static auto operand(Element* first) {
    auto view = cute::make_tensor(cute::make_smem_ptr(first, cute::Swizzle<3, 4, 3>{}), View{});
    return SharedOperand<Major, decltype(view), Depth>{view};
  }
};

// Stops the compiler from moving work on a fragment across this point: it cannot see that WGMMA is
// asynchronous.
template <int Columns>
__device__ __forceinline__ void fence_operand(Fragment<Columns>& fragment) {
  fragment.for_each([](float& value, int, int) { cute::warpgroup_fence_operand(value); });
}

template <class Element, int Columns>
__device__ __forceinline__ void fence_operand(PackedFragment<Element, Columns>& fragment) {
#pragma unroll
  for (uint32_t& word : fragment.words) cute::warpgroup_fence_operand(word);
}

template <int Columns, int Count>
__device__ __forceinline__ void fence_operand(Fragment<Columns> (&fragments)[Count]) {
#pragma unroll
  for (auto& fragment : fragments) fence_operand(fragment);
}

namespace detail {

// The instructions for a result of N columns, with the left operand in shared memory or in registers.
template <class Element, int N, cute::GMMA::Major MajorA, cute::GMMA::Major MajorB>
struct Atoms;

#define JFA_ATOMS(N, Element, TYPES)                                                         \
  template <cute::GMMA::Major MajorA, cute::GMMA::Major MajorB>                              \
  struct Atoms<Element, N, MajorA, MajorB> {                                                 \
    using FromShared = cute::SM90::GMMA::MMA_64x##N##x16_F32##TYPES##_SS<MajorA, MajorB>;    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##N##x16_F32##TYPES##_RS<MajorA, MajorB>; \
  };
#define JFA_WIDTH(N) JFA_ATOMS(N, cutlass::bfloat16_t, BF16BF16) JFA_ATOMS(N, cutlass::half_t, F16F16)
JFA_WIDTH(8)
JFA_WIDTH(16)
JFA_WIDTH(24)
JFA_WIDTH(32)
JFA_WIDTH(48)
JFA_WIDTH(64)
JFA_WIDTH(80)
JFA_WIDTH(96)
JFA_WIDTH(112)
JFA_WIDTH(128)
JFA_WIDTH(144)
JFA_WIDTH(160)
JFA_WIDTH(176)
JFA_WIDTH(192)
JFA_WIDTH(208)
JFA_WIDTH(256)
#undef JFA_WIDTH
#undef JFA_ATOMS

// The descriptor of an operand's k-th 16 of depth. Its address counts 16 bytes.
template <cute::GMMA::Major Major, class Tensor, int Depth>
__device__ __forceinline__ uint64_t descriptor(const SharedOperand<Major, Tensor, Depth>& operand, int k) {
  using namespace cute;
  const auto layout = operand.tensor.layout();
  const auto first = [&] {
    if constexpr (Major == GMMA::Major::K) {
      return make_tensor(operand.tensor.data(),
                         Layout<Shape<_64, _16>, Stride<_64, _1>>{});  // For any height.
    } else {
      return make_tensor(operand.tensor.data(), make_layout(cute::layout<0>(layout), Layout<_16, _64>{}));
    }
  }();
  return GMMA::DescriptorIterator{GMMA::make_gmma_desc<Major>(first)}[layout(0, 16 * k) / 8];
}

template <class Atom, int N, size_t... I, class... Operands>
__device__ __forceinline__ void multiply(Fragment<N>& c, std::index_sequence<I...>, bool accumulate,
                                         Operands... operands) {
  Atom::fma(operands..., c.values[I]..., accumulate ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
}

}  // namespace detail

// Issues c = a b^T, or c += a b^T, for a of 64 rows and b of N rows. Products finish in the order of issue.
template <int N, cute::GMMA::Major MajorA, class A, cute::GMMA::Major MajorB, class B, int Depth>
__device__ __forceinline__ void issue_wgmma(Fragment<N>& c, SharedOperand<MajorA, A, Depth> a,
                                            SharedOperand<MajorB, B, Depth> b, bool accumulate = false) {
  using namespace cute;
  using Element = typename B::value_type;
  using Atom = typename detail::Atoms<Element, N, MajorA, MajorB>::FromShared;
  fence_operand(c);
  warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Depth / 16; ++k) {
    detail::multiply<Atom>(c, std::make_index_sequence<N / 2>{}, accumulate || k > 0,
                           detail::descriptor(a, k), detail::descriptor(b, k));
  }
  warpgroup_commit_batch();
}

// Likewise with a in registers, which must not change until the product has finished.
template <int N, class Element, int Depth, cute::GMMA::Major MajorB, class B>
__device__ __forceinline__ void issue_wgmma(Fragment<N>& c, PackedFragment<Element, Depth>& a,
                                            SharedOperand<MajorB, B, Depth> b, bool accumulate = false) {
  using namespace cute;
  using Atom = typename detail::Atoms<Element, N, GMMA::Major::K, MajorB>::FromRegisters;
  fence_operand(a);
  fence_operand(c);
  warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Depth / 16; ++k) {
    const uint32_t* words = a.words + 4 * k;
    detail::multiply<Atom>(c, std::make_index_sequence<N / 2>{}, accumulate || k > 0, words[0], words[1],
                           words[2], words[3], detail::descriptor(b, k));
  }
  warpgroup_commit_batch();
}

// Issues c = a b^T, where the first `Held` columns of a are in registers too, and are read from there.
template <int N, class Element, int Held, cute::GMMA::Major MajorA, class A, cute::GMMA::Major MajorB,
          class B, int Depth>
__device__ __forceinline__ void issue_wgmma(Fragment<N>& c, PackedFragment<Element, Held>& held,
                                            SharedOperand<MajorA, A, Depth> a,
                                            SharedOperand<MajorB, B, Depth> b) {
  using namespace cute;
  using Atoms = detail::Atoms<Element, N, MajorA, MajorB>;
  constexpr auto kValues = std::make_index_sequence<N / 2>{};
  fence_operand(held);
  fence_operand(c);
  warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Held / 16; ++k) {
    const uint32_t* words = held.words + 4 * k;
    detail::multiply<typename Atoms::FromRegisters>(c, kValues, k > 0, words[0], words[1], words[2], words[3],
                                                    detail::descriptor(b, k));
  }
#pragma unroll
  for (int k = Held / 16; k < Depth / 16; ++k) {
    detail::multiply<typename Atoms::FromShared>(c, kValues, true, detail::descriptor(a, k),
                                                 detail::descriptor(b, k));
  }
  warpgroup_commit_batch();
}

// Waits until at most `Pending` products are unfinished; `results` are the fragments that this makes
// readable.
template <int Pending, class... Results>
__device__ __forceinline__ void wait_wgmma(Results&... results) {
  cute::warpgroup_wait<Pending>();
  (fence_operand(results), ...);
}

}  // namespace jfa::sm90

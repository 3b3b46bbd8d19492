// Chains the pieces' summaries in float32, in place: Z_n becomes M_n Z_(n-1) + Z_n, piece after piece. See
// pieces.h. Columns are independent, so a CTA takes a few of them through all the pieces of one head.
#pragma once

#include "arch/fragment.cuh"
#include "kda/pieces.h"
#include "runtime/launch.h"

namespace jfa::kda {

template <int Dim>
struct Chain {
  // A thread multiplies two rows of M, and shares their depth with 7 other lanes.
  static constexpr int kColumns = 8, kRows = 2, kLanes = 8;
  static constexpr int kThreads = Dim / kRows * kLanes, kCtasPerChain = Dim / kColumns;
  static constexpr int kRuns = Dim / (4 * kLanes);  // Of 4 depths, for each lane.
  static_assert(kRows * kColumns == 2 * kLanes, "Each lane ends up with a pair of sums.");

  // Each head has the chain of its states, and may have a second: of the gradients, or of the row's M.
  JFA_HOST_DEVICE static int chains(const Params& p) { return p.d_out || p.transition ? 2 : 1; }

  __device__ static void run(const Params& p) {
    __shared__ Columns columns[2];
    const int chain = blockIdx.x / kCtasPerChain;
    const bool is_second = chain % chains(p), is_transition = is_second && p.transition;
    const Borders<Dim> borders{p, chain / chains(p),
                               is_second && p.d_out ? Direction::kReverse : Direction::kForward};
    const int steps = borders.summaries();
    if (steps == 0) return;

    // This thread's pair of entries.
    const int lane = threadIdx.x % kLanes, row = threadIdx.x / kLanes * kRows + 2 * lane / kColumns;
    const int column = 2 * lane % kColumns,
              entry = row * Dim + blockIdx.x % kCtasPerChain * kColumns + column;
    const auto pair_of = [&](float* state) { return reinterpret_cast<float2*>(state + entry); };

    float2 pair = *pair_of(is_transition ? borders.transition(0) : borders.left_by(0));
    Share next;
    if (steps > 1) next.load(borders.transition(1), borders.is_reverse());
    for (int step = 1; step < steps; ++step) {
      const Share share = next;
      const float2 own = is_transition ? float2{} : *pair_of(borders.left_by(step));
      next.load(borders.transition(smaller(step + 1, steps - 1)), borders.is_reverse());
      columns[step % 2].pair(row, column) = pair;
      __syncthreads();
      pair = share.times(columns[step % 2]);
      pair.x += own.x, pair.y += own.y;
      if (!is_transition) *pair_of(borders.left_by(step)) = pair;
    }
    if (is_transition) *pair_of(borders.at(p.transition, borders.head)) = pair;
  }

 private:
  // The CTA's columns of a state. Row 4 (kLanes run + lane) + i lies where the lanes read without conflicts.
  struct Columns {
    float4 quads[kRuns][4][kColumns / 4][kLanes];

    __device__ float2& pair(int row, int column) {
      float4& quad = quads[row / (4 * kLanes)][row % 4][column / 4][row / 4 % kLanes];
      return reinterpret_cast<float2*>(&quad)[column % 4 / 2];
    }
  };

  // A thread's share of M, or of its transpose.
  struct Share {
    float entries[kRuns][4][kRows];

    __device__ __forceinline__ void load(const float* matrix, bool is_transposed) {
      const int row = threadIdx.x / kLanes * kRows;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int depth = 4 * (kLanes * run + threadIdx.x % kLanes);
        auto& to = entries[run];
        if (is_transposed) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float2 two = reinterpret_cast<const float2&>(matrix[(depth + i) * Dim + row]);
            to[i][0] = two.x, to[i][1] = two.y;
          }
        } else {
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            const float4 four = reinterpret_cast<const float4&>(matrix[(row + r) * Dim + depth]);
            to[0][r] = four.x, to[1][r] = four.y, to[2][r] = four.z, to[3][r] = four.w;
          }
        }
      }
    }

    // This thread's pair of the product.
    __device__ __forceinline__ float2 times(const Columns& columns) const {
      float sums[kRows * kColumns] = {};
#pragma unroll
      for (int depth = 0; depth < 4 * kRuns; ++depth) {
#pragma unroll
        for (int n = 0; n < kRows * kColumns; n += 4) {
          const float m = entries[depth / 4][depth % 4][n / kColumns];
          const float4 x = columns.quads[depth / 4][depth % 4][n % kColumns / 4][threadIdx.x % kLanes];
          sums[n] += m * x.x, sums[n + 1] += m * x.y, sums[n + 2] += m * x.z, sums[n + 3] += m * x.w;
        }
      }
      // At each step a lane hands over half of its sums.
#pragma unroll
      for (int kept = kLanes; kept > 1; kept /= 2) {
        const bool upper = threadIdx.x & kept / 2;
#pragma unroll
        for (int n = 0; n < kLanes; ++n) {
          if (n >= kept) continue;
          const float low = sums[n], high = sums[kept + n];
          sums[n] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, kept / 2);
        }
      }
      return {sums[0], sums[1]};
    }
  };
};

// Static, since each family compiles it for its own GPUs.
template <int Dim>
static __global__ void __launch_bounds__(Chain<Dim>::kThreads)
    chain_kernel(const __grid_constant__ Params p) {
  Chain<Dim>::run(p);
}

template <class Kernels>
cudaError_t launch_chain(const Params& p, cudaStream_t stream) {
  using C = Chain<Kernels::kDim>;
  if (p.pieces <= 2 && !p.only_summarises) return cudaSuccess;  // The one summary is a true state.
  const int ctas = p.batch * p.heads * C::chains(p) * C::kCtasPerChain;
  return launch(chain_kernel<Kernels::kDim>, {ctas, C::kThreads}, stream, p);
}

}  // namespace jfa::kda

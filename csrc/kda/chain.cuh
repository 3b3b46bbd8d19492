// Chains the pieces' summaries in float32, in place: Z_n becomes M_n Z_(n-1) + Z_n, piece after piece. See
// pieces.h. Columns are independent, so a CTA takes a few of them through all the pieces of one head.
#pragma once

#include "arch/fragment.cuh"
#include "kda/pieces.h"
#include "runtime/launch.h"

namespace jfa::kda {

template <int Dim>
struct Chain {
  // A thread multiplies four rows of M, and shares their depth with 7 other lanes.
  static constexpr int kColumns = 8, kRows = 4, kLanes = 8;
  static constexpr int kThreads = Dim / kRows * kLanes, kCtasPerChain = Dim / kColumns;
  static constexpr int kRuns = Dim / (4 * kLanes);  // Of 4 depths, for each lane.
  static_assert(kRows * kColumns == 4 * kLanes, "Each lane ends up with four sums.");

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

    // This thread's four entries.
    const int lane = threadIdx.x % kLanes, row = threadIdx.x / kLanes * kRows + 4 * lane / kColumns;
    const int column = 4 * lane % kColumns,
              entry = row * Dim + blockIdx.x % kCtasPerChain * kColumns + column;
    const auto own_in = [&](float* state) { return reinterpret_cast<float4*>(state + entry); };

    float4 own = *own_in(is_transition ? borders.transition(0) : borders.left_by(0));
    Blocks next;
    if (steps > 1) next.load(borders.transition(1), borders.is_reverse());
    for (int step = 1; step < steps; ++step) {
      const Blocks blocks = borders.is_reverse() ? next.transposed() : next;
      const float4 z = is_transition ? float4{} : *own_in(borders.left_by(step));
      if (step + 1 < steps) next.load(borders.transition(step + 1), borders.is_reverse());
      columns[step % 2].at(row, column) = own;
      __syncthreads();
      own = blocks.times(columns[step % 2]);
      own.x += z.x, own.y += z.y, own.z += z.z, own.w += z.w;
      if (!is_transition) *own_in(borders.left_by(step)) = own;
    }
    if (is_transition) *own_in(borders.at(p.transition, borders.head)) = own;
  }

 private:
  // The CTA's columns of a state. Row 4 (kLanes run + lane) + i lies where the lanes read without conflicts.
  struct Columns {
    float4 quads[kRuns][4][kColumns / 4][kLanes];

    __device__ float4& at(int row, int column) {
      return quads[row / (4 * kLanes)][row % 4][column / 4][row / 4 % kLanes];
    }
  };

  // A thread's blocks of M: its four rows by the four depths of each run.
  struct Blocks {
    float entries[kRuns][4][4];

    // For the transpose of M, each block is read from its mirror's place, and is then still to be transposed.
    __device__ __forceinline__ void load(const float* matrix, bool is_mirrored) {
      const int row = threadIdx.x / kLanes * kRows;
#pragma unroll
      for (int n = 0; n < 4 * kRuns; ++n) {
        const int depth = 4 * (kLanes * (n / 4) + threadIdx.x % kLanes);
        const int corner = is_mirrored ? depth * Dim + row : row * Dim + depth;
        const float4 four = reinterpret_cast<const float4&>(matrix[corner + n % 4 * Dim]);
        float (&to)[4] = entries[n / 4][n % 4];
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      }
    }

    __device__ __forceinline__ Blocks transposed() const {
      Blocks result;
#pragma unroll
      for (int n = 0; n < 16 * kRuns; ++n)
        result.entries[n / 16][n / 4 % 4][n % 4] = entries[n / 16][n % 4][n / 4 % 4];
      return result;
    }

    // This thread's four entries of the product.
    __device__ __forceinline__ float4 times(const Columns& columns) const {
      float sums[kRows * kColumns] = {};
#pragma unroll
      for (int depth = 0; depth < 4 * kRuns; ++depth) {
#pragma unroll
        for (int n = 0; n < kRows * kColumns; n += 4) {
          const float m = entries[depth / 4][n / kColumns][depth % 4];
          const float4 x = columns.quads[depth / 4][depth % 4][n % kColumns / 4][threadIdx.x % kLanes];
          sums[n] += m * x.x, sums[n + 1] += m * x.y, sums[n + 2] += m * x.z, sums[n + 3] += m * x.w;
        }
      }
      // At each step a lane hands over half of its sums.
#pragma unroll
      for (int distance = kLanes / 2; distance > 0; distance /= 2) {
        const bool upper = threadIdx.x & distance;
#pragma unroll
        for (int n = 0; n < 2 * kLanes; ++n) {
          if (n >= 4 * distance) continue;
          const float low = sums[n], high = sums[4 * distance + n];
          sums[n] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
        }
      }
      return {sums[0], sums[1], sums[2], sums[3]};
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

// Chains the pieces' summaries in float32, in place: Z_n becomes M_n Z_(n-1) + Z_n, piece after piece. See
// pieces.h. Columns are independent, so a CTA takes a few of them through all the pieces of one head.
#pragma once

#include <cute/arch/copy.hpp>

#include "arch/fragment.cuh"
#include "kda/pieces.h"
#include "runtime/launch.h"

namespace jfa::kda {

template <int Dim>
struct Chain {
  // A thread multiplies four rows of M, and shares their depth with 7 other lanes.
  static constexpr int kColumns = 8, kRows = 4, kLanes = 8;
  static constexpr int kThreads = Dim / kRows * kLanes;
  static constexpr int kMostGroups = 4;             // Of kColumns, in a CTA.
  static constexpr int kRuns = Dim / (4 * kLanes);  // Of 4 depths, for each lane.
  static_assert(kRows * kColumns == 4 * kLanes, "Each lane ends up with four sums.");

  // Each head has the chain of its states, and may have a second: of the gradients, or of the row's M.
  JFA_HOST_DEVICE static int chains(const Params& p) { return p.d_out || p.transition ? 2 : 1; }

  __device__ static void run(const Params& p, int groups) {
    __shared__ Columns columns[2][kMostGroups];
    const int ctas = Dim / kColumns / groups, chain = blockIdx.x / ctas, part = blockIdx.x % ctas;
    const bool is_second = chain % chains(p), is_transition = is_second && p.transition;
    const Borders<Dim> borders{p, chain / chains(p),
                               is_second && p.d_out ? Direction::kReverse : Direction::kForward};
    const int steps = borders.summaries();
    if (steps == 0) return;

    // The scans' traffic has pushed most summaries out of L2. Each CTA fetches a share, in lines of 32
    // entries.
    const int lines = Dim * Dim / 32 / ctas;
    for (int n = lines + threadIdx.x; n < steps * lines; n += kThreads) {
      const int entry = 32 * (part * lines + n % lines);
      cute::prefetch(borders.transition(n / lines) + entry),
          cute::prefetch(borders.left_by(n / lines) + entry);
    }

    // This thread's four entries of each group.
    const Place place(borders.is_reverse());
    const int row = place.first_row + 4 * place.member / kColumns, column = 4 * place.member % kColumns;
    const auto own_in = [&](float* state, int group) {
      return reinterpret_cast<float4*>(state + row * Dim + (part * groups + group) * kColumns + column);
    };
    float* row_transition = borders.at(p.transition, borders.head);

    Blocks next;
    if (steps > 1) next.load(borders.transition(1), place);
    for (int group = 0; group < groups; ++group) {
      const float4 own = *own_in(is_transition ? borders.transition(0) : borders.left_by(0), group);
      columns[0][group].at(row, column) = own;
      if (is_transition) *own_in(row_transition, group) = own;
    }
    for (int step = 1; step < steps; ++step) {
      const Blocks blocks = borders.is_reverse() ? next.transposed() : next;
      if (step + 1 < steps) next.load(borders.transition(step + 1), place);
      __syncthreads();
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        float4* result = own_in(is_transition ? row_transition : borders.left_by(step), group);
        const float4 z = is_transition ? float4{} : *result,
                     x = blocks.times(columns[(step - 1) % 2][group], place);
        *result = columns[step % 2][group].at(row, column) = {x.x + z.x, x.y + z.y, x.z + z.z, x.w + z.w};
      }
    }
  }

 private:
  // Adjacent threads read adjacent memory: further depths of M, or further rows of its transpose.
  struct Place {
    bool is_mirrored;
    int spacing, member;  // Of the kLanes lanes that share rows: how far apart they lie, and which this is.
    int first_row;

    __device__ explicit Place(bool is_mirrored)
        : is_mirrored(is_mirrored), spacing(is_mirrored ? kWarpThreads / kLanes : 1) {
      member = threadIdx.x / spacing % kLanes;
      first_row = (threadIdx.x / (spacing * kLanes) * spacing + threadIdx.x % spacing) * kRows;
    }
  };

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
    __device__ __forceinline__ void load(const float* matrix, const Place& place) {
      const int row = place.first_row;
#pragma unroll
      for (int n = 0; n < 4 * kRuns; ++n) {
        const int depth = 4 * (kLanes * (n / 4) + place.member);
        const int corner = place.is_mirrored ? depth * Dim + row : row * Dim + depth;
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
    __device__ __forceinline__ float4 times(const Columns& columns, const Place& place) const {
      float sums[kRows * kColumns] = {};
#pragma unroll
      for (int depth = 0; depth < 4 * kRuns; ++depth) {
#pragma unroll
        for (int n = 0; n < kRows * kColumns; n += 4) {
          const float m = entries[depth / 4][n / kColumns][depth % 4];
          const float4 x = columns.quads[depth / 4][depth % 4][n % kColumns / 4][place.member];
          sums[n] += m * x.x, sums[n + 1] += m * x.y, sums[n + 2] += m * x.z, sums[n + 3] += m * x.w;
        }
      }
      // At each step a lane hands over half of its sums.
#pragma unroll
      for (int distance = kLanes / 2; distance > 0; distance /= 2) {
        const bool upper = place.member & distance;
#pragma unroll
        for (int n = 0; n < 2 * kLanes; ++n) {
          if (n >= 4 * distance) continue;
          const float low = sums[n], high = sums[4 * distance + n];
          sums[n] = (upper ? high : low) +
                    __shfl_xor_sync(kWholeWarp, upper ? low : high, distance * place.spacing);
        }
      }
      return {sums[0], sums[1], sums[2], sums[3]};
    }
  };
};

// Static, since each family compiles it for its own GPUs.
template <int Dim>
static __global__ void __launch_bounds__(Chain<Dim>::kThreads)
    chain_kernel(const __grid_constant__ Params p, int groups) {
  Chain<Dim>::run(p, groups);
}

template <class Kernels>
cudaError_t launch_chain(const Params& p, cudaStream_t stream) {
  using C = Chain<Kernels::kDim>;
  if (p.pieces <= 2 && !p.only_summarises) return cudaSuccess;  // The one summary is a true state.
  // Each CTA reads all of every M, so they are no more than fill a large GPU.
  constexpr int kEnoughCtas = 128;
  const int all_groups = p.batch * p.heads * C::chains(p) * (Kernels::kDim / C::kColumns);
  int groups = 1;
  while (groups < C::kMostGroups && all_groups / groups > kEnoughCtas) groups *= 2;
  return launch(chain_kernel<Kernels::kDim>, {all_groups / groups, C::kThreads}, stream, p, groups);
}

}  // namespace jfa::kda

// The scan of the state over the chunks of a piece, and of its gradient in reverse. params.h has the
// formulas. by_channel/ and by_head/ each have the first two of these roles:
//
//   role       who                     does                             waits for
//   consumers  one warpgroup, or two   carry 64 columns of the state    the producers to store a chunk's
//              for a summary           each through a chunk             operands
//   producers  teams, which take       make the right operands          a chunk's inputs; the consumers to
//              chunks in turn                                           free a stage of operands
//   copier     one thread              loads inputs and stores          the last readers to free a stage of
//                                      results, with TMA                inputs; the consumers' results
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kda/sm90/columns.cuh"

namespace jfa::kda::sm90 {

template <class Consumer>
struct Scan {
  using Traits = typename Consumer::Traits;
  using Producer = typename Consumer::Producer;
  using Shared = Stages<Producer>;
  static constexpr int kDim = Traits::kDim;
  static constexpr bool kReverse = Traits::kReverse, kSummary = Traits::kSummary;

  // A summary has the columns of Z, and then those of M.
  static constexpr int kConsumers = kSummary ? 2 : 1, kCtasPerPiece = kDim / kWgmmaRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kCopierWarp = kConsumerWarps + Producer::kTeams * Producer::kTeamWarps;

  // Where each role is whole warpgroups, the copier's gives its registers to the others.
  static constexpr bool kTradesRegisters = kCopierWarp % kWarpgroupWarps == 0;
  static constexpr int kThreads = (kCopierWarp + (kTradesRegisters ? kWarpgroupWarps : 1)) * kWarpThreads,
                       kMinCtas = 1;

  __device__ static void run(const ScanParams& p) {
    Shared& shared = shared_memory<Shared>();
    const int index = blockIdx.x / kCtasPerPiece, part = blockIdx.x % kCtasPerPiece, warp = warp_index();
    const Direction direction = kReverse ? Direction::kReverse : Direction::kForward;
    const bool summarises = kSummary || (kReverse && !p.saves);
    const Piece piece =
        summarises ? summary_piece<kDim>(p, index, direction) : scan_piece<kDim>(p, index, direction);
    const bool has_z = !kSummary || part == 0, has_m = kSummary && part == kCtasPerPiece - 1;
    if (summarises && !(has_z && piece.last) && !(has_m && piece.transition)) return;

    if (threadIdx.x == 0) {
      shared.inputs_pipeline.init(Producer::kConsumersReadInputs ? kConsumerWarps : Producer::kTeamWarps);
      shared.operands_pipeline.init(kConsumerWarps, Producer::kTeamWarps);
      shared.values_pipeline.init(kConsumerWarps);
      shared.piece = piece;
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (warp < kConsumerWarps) {
      trade_registers<Producer::kRegisters.consumer>();
      const int column = (part * kConsumerWarps + warp) * kWarpRows + 2 * fragment_row(0);
      const bool is_transition = kSummary && part * kConsumerWarps + warp >= kDim / kWarpRows;
      consume(p, shared, steps_of(shared), {column % kDim, is_transition});
    } else if (warp < kCopierWarp) {
      trade_registers<Producer::kRegisters.producer>();
      const unsigned own = warp - kConsumerWarps;
      Producer::run(p, shared, steps_of(shared), own / Producer::kTeamWarps, own % Producer::kTeamWarps);
    } else {
      trade_registers<Producer::kRegisters.copier>();
      if (warp == kCopierWarp && cute::elect_one_sync()) copy(p, shared, steps_of(shared));
    }
  }

 private:
  // Each role reads them once it has its registers.
  __device__ static Steps<kReverse> steps_of(const Shared& shared) {
    return {shared.piece, kReverse || Traits::kReplay};
  }

  template <int Count>
  __device__ __forceinline__ static void trade_registers() {
    constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
    if constexpr (kTradesRegisters && Count > kAtLaunch) cutlass::arch::warpgroup_reg_alloc<Count>();
    if constexpr (kTradesRegisters && Count < kAtLaunch) cutlass::arch::warpgroup_reg_dealloc<Count>();
  }

  __device__ __forceinline__ static void consume(const ScanParams& p, Shared& shared,
                                                 const Steps<kReverse>& steps, Columns<Traits> own) {
    own.start(shared.piece);
    for (int step = 0; step < steps.count; ++step) {
      const Chunk<typename Traits::Config> chunk(p, steps.batch, steps.head, steps.index(step));
      shared.operands_pipeline.wait(step);
      wait_wgmma<0>(own.state);  // None is pending, but ptxas forgets that from one step to the next.
      if constexpr (kReverse) {
        Consumer::step_back(p, own, shared, step, chunk);
      } else {
        Consumer::step_forward(p, own, shared, step, chunk);
      }
      shared.operands_pipeline.release(step);
      if constexpr (Producer::kConsumersReadInputs) shared.inputs_pipeline.release(step);
      shared.values_pipeline.release(step);
    }
    own.finish(shared.piece);
  }

  // After a chunk's loads it stores the results that lie where the next chunk's values go.
  __device__ static void copy(const ScanParams& p, Shared& shared, const Steps<kReverse>& steps) {
    const int value_box = steps.head * (kDim / kBoxWidth) + blockIdx.x % (kDim / Traits::kValues);
    const int bytes = Producer::Inputs::bytes(p) + sizeof(typename Traits::Values);
#pragma unroll 1
    for (int step = 0; step < steps.count + Producer::kValueStages - 1; ++step) {
      if (step < steps.count) {
        const int index = steps.index(step);
        uint64_t* barrier = shared.inputs_pipeline.acquire_for_copy(step, bytes);
        shared.inputs_of(step).start_copies(p, steps.batch, steps.head, index, barrier);
        if constexpr (Traits::kHasQueries) cute::tma_store_wait<0>();
        start_loading(&shared.values_of(step), p.values_map, steps.batch, index, value_box, barrier);
      }
      shared.values_pipeline.acquire(step + 1);
      if (const int done = step + 1 - Producer::kValueStages; Traits::kHasQueries && p.saves && done >= 0)
        start_storing(&shared.values_of(done), p.results_map, steps.batch, steps.index(done), value_box);
    }
    if constexpr (Traits::kHasQueries) cute::tma_store_wait<0>();
  }
};

}  // namespace jfa::kda::sm90

// Hopper's kernel for the widest heads: MLA's 576 and 512, and keys and values of 512. Its work is divided as
// decoding's is: see decode/shares.h.
//
// A tile's 64 x 512 sums take half of an SM's registers, so two warpgroups share them. A third holds most of
// the queries in its registers, which leaves shared memory to the keys.
//
//   Role        Who             Job
//   loader      warp 0          copies each block of 64 keys in halves of 256 columns
//   scheduler   warp 1          finds the CTA's pieces
//   scorer      warpgroup 1     scores and softmax
//   summer h    warpgroup 2+h   weighted values, for half h of the columns; it widens an 8-bit half too
//
//   Barrier               Filled by   Waited for by    Released
//   piece_pipeline        scheduler   all other roles  by each, at the piece's end
//   half_pipeline         loader      scorer           by a half's last reader, in all CTAs of the cluster
//   widened_pipeline      summers     scorer           (with 8 bits; the summers then wait for the loader)
//   weight_pipelines[h]   scorer      summer h         after its product
//
// The scorer hands over a block's weights only once its values have arrived.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/decode/combine.cuh"
#include "attention/decode/pieces.cuh"
#include "attention/wide/loader.cuh"
#include "attention/wide/scorer.cuh"
#include "attention/wide/summer.cuh"
#include "attention/wide/trim.h"

namespace jfa::attention::wide {

constexpr int kThreads = (2 + kHalves) * kWarpgroupThreads;
constexpr int kLoaderRegisters = 48, kScorerRegisters = 144, kSummerRegisters = 160;
static_assert((kLoaderRegisters + kScorerRegisters + kHalves * kSummerRegisters) * kWarpgroupThreads ==
              65536);

template <class Shared>
__device__ __forceinline__ void schedule(const Arguments& args, Shared& shared) {
  auto& pipeline = shared.piece_pipeline;
  uint32_t item = 0;
  for_each_piece(args.params, args.shares, args.workspace, blockIdx.x, [&](const Piece& found) {
    pipeline.acquire(item);
    Piece& piece = shared.pieces[pipeline.stage(item)] = found;
    trim(piece, args.params.problem.heads_per_kv, args.cluster_ctas * kTileRows, kBlockKeys);
    pipeline.commit(item++);
  });
  if (lane_index() == 0) {
    pipeline.acquire(item);
    shared.pieces[pipeline.stage(item)].blocks = 0;
    pipeline.commit(item);
  }
}

template <class Entry>
__global__ void __launch_bounds__(kThreads, 1) wide_attention(const __grid_constant__ Arguments args) {
  static_assert(sizeof(Shared<Entry>) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Shared<Entry>*>(bytes);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&args.key);
    shared.init(args.cluster_ctas);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  cutlass::arch::wait_on_dependent_grids();
  cutlass::arch::launch_dependent_grids();

  const int warpgroup = warp_index() / kWarpgroupWarps, warp = warp_index() % kWarpgroupWarps;
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp == 0) Loader(args, shared).run();
    if (warp == 1) schedule(args, shared);
  } else if (warpgroup == 1) {
    cutlass::arch::warpgroup_reg_alloc<kScorerRegisters>();
    Scorer(args, shared, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<kSummerRegisters>();
    Summer(args, shared, warpgroup - 2, warp).run();
  }
}

template <class Entry>
cudaError_t launch_wide(const DecodeParams& params, const Plan& plan, cudaStream_t stream) {
  constexpr int kCacheBytes = Entry::kRow.cache_bits / 8;
  const Problem& p = params.problem;
  const Shares shares(params, Entry::kRow, plan);
  // Neighbours in a team share a KV head if its tiles come in pairs, whatever the sequence.
  const bool has_pairs = params.paging.table ? p.heads_per_kv % (2 * kTileRows) == 0
                                             : divide_up(p.queries * p.heads_per_kv, kTileRows) % 2 == 0;
  Arguments args{params,
                 shares,
                 lay_out<DecodeWorkspace>(params.workspace, p, Entry::kRow, shares),
                 has_pairs && shares.team % 2 == 0 ? 2 : 1,
                 {},
                 {}};
  JFA_RETURN_IF_ERROR(sm90::make_cache_map<kCacheBytes>(args.key, p.key, p.key_dim, params, shares));
  if (!Entry::kRow.values_in_keys) {
    JFA_RETURN_IF_ERROR(sm90::make_cache_map<kCacheBytes>(args.value, p.value, p.value_dim, params, shares));
  }
  JFA_RETURN_IF_ERROR(launch(wide_attention<Entry>,
                             {shares.ctas(), kThreads, sizeof(Shared<Entry>), true, args.cluster_ctas},
                             stream, args));
  return launch_combine<ElementOf<Entry::kRow.dtype>>(params, shares, args.workspace, kValueDim, stream);
}

}  // namespace jfa::attention::wide

// Hopper's decoding kernel: persistent CTAs, one on each SM, that each work through the pieces of a share.
//
//   Role           Warps    Fills                         Released by
//   query loaders  0 and 1  query_pipelines[warp]         a consumer, after the piece's last scores
//   scheduler      2        pieces                        all other roles
//   loader         3        pipeline, or narrow_pipeline  the consumers, or the widener
//   consumers      4 to 11                                (the second only with over 64 rows)
//   widener        8 to 11  pipeline                      the consumer
//
// Only the kernels for 8-bit caches have the widener, in the second consumer's place.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>
#include <cutlass/arch/reg_reconfig.h>

#include "attention/decode/combine.cuh"
#include "attention/decode/pieces.cuh"
#include "attention/decode/sm90/consumer.cuh"
#include "attention/decode/sm90/loads.cuh"

namespace jfa::attention::sm90 {

constexpr int kDecodeThreads = 3 * kWarpgroupThreads;

template <class Config>
__device__ void schedule_pieces(const DecodeArguments& args, PieceQueue& pieces) {
  Shares shares = args.shares;
  // As constants, which makes shifts of the divisions by them.
  shares.tile_rows = Config::kConsumers * kWgmmaRows;
  shares.block_keys = Config::kKeys;
  uint32_t number = 0;
  for_each_piece(args.params, shares, args.workspace, blockIdx.x,
                 [&](const Piece& piece) { pieces.push(number++, piece); });
  if (lane_index() == 0) pieces.push(number, {});
  // Whoever waits for this kernel counts on the one before too. Any earlier CTA would keep a later from its
  // SM.
  if (args.params.is_independent && blockIdx.x == gridDim.x - 1) cutlass::arch::wait_on_dependent_grids();
}

template <class Entry>
__global__ void __launch_bounds__(kDecodeThreads, 1)
    decode_kernel(const __grid_constant__ DecodeArguments args) {
  using Config = DecodeConfig<Entry>;
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(bytes);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&args.key);
    cute::prefetch_tma_descriptor(&args.value);
    shared.init(args.consumers);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (!args.params.is_independent) cutlass::arch::wait_on_dependent_grids();
  cutlass::arch::launch_dependent_grids();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == 3) {
      if constexpr (Config::kWidens) {
        load_blocks<Config>(args, shared.pieces, shared.narrow_blocks, shared.narrow_pipeline);
      } else {
        load_blocks<Config>(args, shared.pieces, shared.blocks, shared.pipeline);
      }
    } else if (warp == 2) {
      schedule_pieces<Config>(args, shared.pieces);
    } else if (warp < Config::kConsumers) {
      load_queries<Config>(args, shared, warp);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    if (warp / kWarpgroupWarps <= args.consumers) {
      DecodeConsumer<Config>(args, shared, warp - kWarpgroupWarps).run();
    } else if constexpr (Config::kWidens) {
      widen_blocks<Config>(shared);
    }
  }
}

template <class Entry>
cudaError_t launch_decode(const DecodeParams& params, const Plan& plan, cudaStream_t stream) {
  using Config = DecodeConfig<Entry>;
  const Problem& p = params.problem;
  const Shares shares(params, Entry::kRow, plan);
  const auto workspace = lay_out<DecodeWorkspace>(params.workspace, p, Entry::kRow, shares);
  DecodeArguments args{params, shares, workspace, divide_up(workspace.rows, kWgmmaRows), {}, {}};
  JFA_RETURN_IF_ERROR(make_cache_map<Config::kCacheBytes>(args.key, p.key, p.key_dim, params, shares));
  JFA_RETURN_IF_ERROR(make_cache_map<Config::kCacheBytes>(args.value, p.value, p.value_dim, params, shares));
  JFA_RETURN_IF_ERROR(launch(decode_kernel<Entry>,
                             {shares.ctas(), kDecodeThreads, sizeof(typename Config::Shared), true}, stream,
                             args));
  return launch_combine<typename Config::Element>(params, shares, workspace, Config::kDim, stream);
}

}  // namespace jfa::attention::sm90

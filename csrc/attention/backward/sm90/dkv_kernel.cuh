// The second kernel of the two-kernel backward pass: dK and dV, after dq_kernel.cuh has made dQ and delta.
//
//   dV += P^T dO        dK += dS^T Q
//
// It has a scheduler, a producer and two consumers, which wait for each other as key_tile_loads.cuh
// tabulates. The consumers never wait for one another, and the spare warps are idle.
#pragma once

#include "attention/backward/sm90/key_tile_warp.cuh"

namespace jfa::attention::sm90 {

template <class Entry>
struct DkvKernel {
  using Config = KeyTileConfig<Entry>;
  using Warp = KeyTileWarp<Config>;
  using Arguments = KeyTileArguments;
  using Shared = KeyTileLoads<Config>;
  static constexpr int kConsumers = kKeyTileConsumers, kProducerRegisters = 24;

  __device__ static void schedule(const Arguments& args, Shared& shared) {
    shared.schedule(args, args.workspace.claimed_dk_tiles, [](const Tile&) {});
  }
  __device__ static void produce(const Arguments& args, Shared& shared) { shared.produce(args); }
  __device__ static void run_spare_warp(const Arguments&, Shared&, int) {}

  __device__ __forceinline__ static void consume(const Arguments& args, Shared& shared, int warp_index) {
    Warp::for_each_tile(args, shared, warp_index, [](Warp warp) {
      Fragment<Config::kKeyDim> d_key;
      Fragment<Config::kValueDim> d_value;
      warp.for_each_step([&](const typename Warp::Step& step) {
        typename Warp::Packed weights, d_scores;
        warp.make_weights_and_d_scores(step, weights, d_scores);
        if constexpr (Config::kMakesDv) issue_wgmma(d_value, weights, warp.d_out().columns(), !step.first);
        issue_wgmma(d_key, d_scores, warp.queries().columns(), !step.first);
        wait_wgmma<0>(d_key, d_scores);
        if constexpr (Config::kMakesDv) wait_wgmma<0>(d_value, weights);
      });
      warp.release_keys();
      warp.store_dk(d_key);
      if constexpr (Config::kMakesDv) warp.store_dv(d_value);
    });
  }
};

}  // namespace jfa::attention::sm90

// Hopper's kernel for prefill from pages. Its steps are those of attention/forward/sm90/kernel.cuh, and it
// runs in the same frame. Each consumer warpgroup owns 64 rows of a tile.
//
//   Barrier             Filled by                  Waited for by     Released
//   tiles               scheduler                  all other roles   once the tile's output is stored
//   query_pipelines[c]  producer                   consumer c        after the tile's last scores
//   pipelines[keys]     spare warp 0, the loader   consumers         after the block's scores
//   pipelines[values]   spare warp 1, likewise     consumers         after the block's weighted values
//   landings[either]    that loader                see below         once the block is widened
//   ping-pong[c]        consumer c - 1             consumer c        (a named barrier)
//
// With 8-bit pages every block goes to `landings`, and a last warpgroup widens it and fills `pipelines`. With
// 16-bit pages only a block that must be cleared does, and the loader waits for it itself.
#pragma once

#include "arch/sm90/ping_pong.cuh"
#include "attention/sm90/frame.cuh"
#include "paged/combine.cuh"
#include "paged/list.cuh"
#include "paged/sm90/widener.cuh"

namespace jfa::paged::sm90 {

template <class Entry>
class Prefill {
  static constexpr Row kRow = Entry::kRow;
  static constexpr int kDim = kRow.key_dim, kKeys = kRow.block_keys;
  static constexpr bool kWidens = kRow.page_bits == 8;
  using Element = ElementOf<kRow.dtype>;
  static constexpr int kTileConsumers = kRow.tile_rows / kWgmmaRows,
                       kWarps = kTileConsumers * kWarpgroupWarps;
  static constexpr int kLandings = kWidens ? 2 : 1;
  // With four warpgroups, ptxas takes no instruction that names more than 128 registers.
  static constexpr int kValueParts = kWidens && kDim > 128 ? 2 : 1;
  using Writer = std::conditional_t<(kDim * kKeys * kRow.stages > 2 * 128 * 128 || kDim > 128 || kWidens),
                                    ShufflingRowWriter, StagedRowWriter>;
  enum { kOfKeys, kOfValues };
  static_assert(kRow.stages >= 2, "A step holds its own keys and the values of the step before.");
  static_assert(kRow.tile_rows % kWgmmaRows == 0 && kKeys % kPageMultiple == 0 && kDim % kBoxWidth == 0);

 public:
  static constexpr int kConsumers = kTileConsumers + kWidens;  // To the frame, the widener is one too.
  static constexpr int kProducerRegisters = kTileConsumers == 3 ? 32 : 40;

  struct Arguments {
    Work work;
    CUtensorMap query, pages[2];
  };

  struct Shared {
    SharedMatrix<Element, kWgmmaRows, kDim> queries[kTileConsumers];
    SharedMatrix<Element, kKeys, kDim> blocks[2][kRow.stages];
    attention::sm90::OnlyIf<kWidens, NarrowBlock<kKeys, kDim>[2][kLandings]> narrow_blocks;
    Writer writers[kWarps];
    Pipeline<1> query_pipelines[kTileConsumers];
    Pipeline<kRow.stages> pipelines[2];
    Pipeline<kLandings> landings[2];
    TileQueue<ScaledTile> tiles;

    __device__ void init() {
      for (auto& pipeline : query_pipelines) pipeline.init(kWarpgroupWarps);
      for (auto& pipeline : pipelines) pipeline.init(kWarps, kWidens ? kWidenerWarps : 1);
      for (auto& pipeline : landings) pipeline.init(kWidenerWarps);
      tiles.init(kConsumers * kWarpgroupWarps + 3);
    }
  };

  // Every other role waits for a tile, and so for the list and all that came before it.
  __device__ static void schedule(const Arguments& args, Shared& shared) {
    cutlass::arch::wait_on_dependent_grids();
    Counts& counts = *args.work.workspace.counts;
    shared.tiles.template fill<true>(
        blockIdx.x < counts.working_ctas ? counts.tiles : 0, &counts.claimed_tiles,
        [&](int index, int, ScaledTile& tile) { tile = ScaledTile(args.work, index); },
        [&](const ScaledTile& tile) {
          for (int consumer = 0; consumer < kTileConsumers; ++consumer) {
            attention::sm90::prefetch_rows<kDim>(args.query, queries_of(args, tile, consumer));
          }
        });
  }

  __device__ static void produce(const Arguments& args, Shared& shared) {
    for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release_alone(number++)) {
      for (int consumer = 0; consumer < kTileConsumers; ++consumer) {
        const auto rows = queries_of(args, shared.tiles[number], consumer);
        auto& to = shared.queries[consumer];
        attention::sm90::copy_rows(to, args.query, rows,
                                   shared.query_pipelines[consumer].acquire_for_copy(number, sizeof(to)));
      }
    }
  }

  __device__ __forceinline__ static void run_spare_warp(const Arguments& args, Shared& shared, int which) {
    auto& pipeline = shared.pipelines[which];
    auto& landing = shared.landings[which];
    uint32_t cuts = 0;
    for_each_block(shared, [&](const Tile& tile, int left, int first_key, uint32_t step) {
      if (which == kOfKeys && lane_index() == 0) shared.tiles.request_next_in_time(left, tile.blocks);
      const BlockSource<kKeys> source(args.work, tile, first_key);
      if constexpr (kWidens) {
        landing.acquire(step);
        source.template copy<1>(shared.narrow_blocks[which][landing.stage(step)], args.pages[which],
                                landing.full_barrier(step));
      } else {
        auto& block = shared.blocks[which][pipeline.stage(step)];
        const bool is_cut = source.has_cut_copy();
        pipeline.acquire(step);
        source.template copy<2>(block, args.pages[which],
                                is_cut ? landing.full_barrier(cuts) : pipeline.full_barrier(step));
        if (!is_cut) return;
        landing.wait(cuts++);
        clear_other_rows(block, written_rows(tile, first_key));
        pipeline.commit_by_warp(step);
      }
    });
  }

  __device__ __forceinline__ static void consume(const Arguments& args, Shared& shared, int warp) {
    if constexpr (kWidens) {
      // The frame gave the three warpgroups equal shares of the registers.
      if (warp >= kWarps) {
        cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
        return widen(shared, (warp - kWarps) / kWidenerWarps, warp % kWidenerWarps);
      }
      cutlass::arch::warpgroup_reg_alloc<216>();
    }
    if (shared.tiles.wait(0)) Prefill(args, shared, warp).run();
  }

 private:
  // By a whole warp: visit(tile, how many of its blocks are left, the block's first key, the step).
  template <class Visit>
  __device__ __forceinline__ static void for_each_block(Shared& shared, Visit visit) {
    for (uint32_t number = 0, step = 0; shared.tiles.wait(number); shared.tiles.release(number++)) {
      const Tile& tile = shared.tiles[number];
#pragma unroll 1
      for (int left = tile.blocks; left > 0; --left)
        visit(tile, left, tile.first_key + (left - 1) * kKeys, step++);
    }
  }

  __device__ __forceinline__ static void widen(Shared& shared, int which, int warp) {
    auto& pipeline = shared.pipelines[which];
    auto& landing = shared.landings[which];
    for_each_block(shared, [&](const Tile& tile, int, int first_key, uint32_t step) {
      landing.wait(step);
      pipeline.acquire(step);
      widen_block(shared.blocks[which][pipeline.stage(step)],
                  shared.narrow_blocks[which][landing.stage(step)], written_rows(tile, first_key), warp);
      pipeline.commit_by_warp(step);
      landing.release(step);
    });
  }

  __device__ Prefill(const Arguments& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), consumer_(warp / kWarpgroupWarps) {}

  __device__ static attention::sm90::RowsAt queries_of(const Arguments& args, const ScaledTile& tile,
                                                       int consumer) {
    return {0, tile.first_head,
            tile.of.first_row + TileRows<Element, true>{args.work, tile, 0}.query(consumer * kWgmmaRows)};
  }

  __device__ __forceinline__ void run() {
    PingPong<kTileConsumers>::begin(consumer_);
    for (; shared_.tiles.wait(tile_); ++tile_) {
      const ScaledTile& tile = shared_.tiles[tile_];
      blocks_left_ = warp_uniform(tile.blocks);
      first_key_ = warp_uniform(tile.first_key) + blocks_left_ * kKeys;
      unmasked_ = attention::warp_uniform(rows(tile_).unmasked());
      needs_pass_ = warp_uniform(tile.scaling.needs_pass);
      shared_.query_pipelines[consumer_].wait(tile_);
      take_step<true>();
      while (blocks_left_ > 0) take_step<false>();
    }

    issue_weighted_values();
    rows(tile_ - 1).store_statistics(softmax_, out_factors_);
    wait_wgmma<0>(out_, weights_);
    rows(tile_ - 1).store_out(shared_.writers[warp_], out_, out_factors_);
    PingPong<kTileConsumers>::end(consumer_);
  }

  // A tile's first step also ends the tile before it.
  template <bool First>
  __device__ __forceinline__ void take_step() {
    const bool has_previous = !First || step_ > 0;
    --blocks_left_;
    first_key_ -= kKeys;
    Fragment<kKeys> scores;

    pipeline(kOfKeys).wait(step_);
    PingPong<kTileConsumers>::wait(consumer_);
    issue_wgmma(scores, shared_.queries[consumer_].rows(), block(kOfKeys, step_).rows());
    issue_weighted_values(has_previous);
    PingPong<kTileConsumers>::signal(consumer_);

    if constexpr (First) {
      if (has_previous) rows(tile_ - 1).store_statistics(softmax_, out_factors_);
      rows(tile_).start(softmax_);
    }
    const bool is_masked = !unmasked_.contains(Range{first_key_, first_key_ + kKeys});
    attention::Visibility<kKeys> visible;
    if (is_masked) visible = rows(tile_).template visibility<kKeys>(first_key_);
    const bool ignores_negative = !First && softmax_.ignores_negative_scores();

    wait_wgmma<kValueParts>(scores);
    pipeline(kOfKeys).release(step_);
    if (blocks_left_ == 0) shared_.query_pipelines[consumer_].release(tile_);
    if (needs_pass_) shared_.tiles[tile_].scaling.apply(scores, args_.work.params.soft_cap != 0);
    if (is_masked) visible.apply(scores);
    const PerRow highest = ignores_negative ? softmax_.highest_if_positive(scores) : softmax_.highest(scores);
    const bool rescale = First || softmax_.needs_rescale(highest);

    // All four warps must reach the same wait, so it lies between two branches.
    PerRow correction;
    if (rescale) correction = softmax_.update_max(highest, scores);
    wait_wgmma<0>(out_, weights_);
    if (!First && rescale) out_.for_each([&](float& sum, int r, int) { sum *= correction.values[r]; });
    if (has_previous) pipeline(kOfValues).release(step_ - 1);

    softmax_.template exponentiate</*Paced=*/true>(scores);
    weights_.assign(scores);

    if (First && has_previous) {
      rows(tile_ - 1).store_out(shared_.writers[warp_], out_, out_factors_);
      shared_.tiles.release(tile_ - 1);
    }
    out_holds_sum_ = !First;
    ++step_;
  }

  // The very first step multiplies whatever is in the values' stage, and the next overwrites the result.
  __device__ __forceinline__ void issue_weighted_values(bool loaded = true) {
    if (loaded) pipeline(kOfValues).wait(step_ - 1);
    auto& parts = reinterpret_cast<Fragment<kDim / kValueParts>(&)[kValueParts]>(out_);
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) {
      const auto values = block(kOfValues, step_ - 1).template columns<kDim / kValueParts>(part);
      issue_wgmma(parts[part], weights_, values, out_holds_sum_);
    }
  }

  __device__ auto& pipeline(int which) const { return shared_.pipelines[which]; }
  __device__ auto& block(int which, uint32_t step) const {
    return shared_.blocks[which][pipeline(which).stage(step)];
  }
  __device__ TileRows<Element, true> rows(uint32_t tile) const {
    return {args_.work, shared_.tiles[tile], warp_ * kWarpRows};
  }

  const Arguments& args_;
  Shared& shared_;
  const int warp_, consumer_;

  uint32_t tile_ = 0, step_ = 0;  // Counted over the CTA's life.
  int blocks_left_, first_key_;
  Range unmasked_;
  bool needs_pass_;

  Softmax softmax_{1};
  PackedFragment<Element, kKeys> weights_{};  // Of the previous step.
  Fragment<kDim> out_{};
  bool out_holds_sum_ = false;
  float out_factors_[2];
};

template <class Entry>
cudaError_t launch_prefill(const Launch& call, const Plan& plan, cudaStream_t stream) {
  const Params& p = call.params;
  using Kernel = Prefill<Entry>;
  constexpr int kPageBytes = Entry::kRow.page_bits / 8;
  typename Kernel::Arguments args{Work(p, Entry::kRow, plan.multiprocessors), {}, {}};
  const Work& work = args.work;
  const int packed = work.schedule.packed;
  JFA_RETURN_IF_ERROR(attention::sm90::make_rows_map(args.query, p.query, 1, p.tokens, p.heads(), p.key_dim,
                                                     kWgmmaRows / packed, packed));
  JFA_RETURN_IF_ERROR(make_pages_map<kPageBytes>(args.pages[0], p.key_pages, p.key_dim, work));
  JFA_RETURN_IF_ERROR(make_pages_map<kPageBytes>(args.pages[1], p.values(), p.value_page_dim(), work));

  JFA_RETURN_IF_ERROR(launch_list(work, true, stream));
  const LaunchShape shape{work.schedule.ctas, attention::sm90::kKernelThreads<Kernel>,
                          sizeof(typename Kernel::Shared), true};
  JFA_RETURN_IF_ERROR(launch(attention::sm90::attention_kernel<Kernel>, shape, stream, args));
  if (call.launch_decoding) call.launch_decoding();
  return launch_combine<ElementOf<Entry::kRow.dtype>>(work, true, stream);
}

}  // namespace jfa::paged::sm90

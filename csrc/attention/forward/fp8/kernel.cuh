// Hopper's forward kernel in FP8. Its steps are those of forward/sm90/kernel.cuh: each issues the scores of
// one block and the weighted values of the block before. A tile's steps form runs (carried_rows.cuh), and a
// run's first step also ends the run before it.
//
//   Barrier             Filled by                  Waited for by     A consumer releases it
//   tiles               scheduler                  all other roles   once the tile's output is stored
//   query_pipelines[c]  producer                   consumer c        after the tile's last scores
//   key_pipeline        producer                   consumers         after the block's scores
//   value_pipeline      producer, one step later   consumers         after the block's weighted values
//   ping-pong[c]        consumer c - 1             consumer c        (a named barrier, for three consumers)
#pragma once

#include "arch/sm90/ping_pong.cuh"
#include "attention/forward/config.cuh"
#include "attention/forward/epilogue.cuh"
#include "attention/forward/fp8/carried_rows.cuh"
#include "attention/forward/fp8/loads.cuh"
#include "attention/forward/fp8/softmax.cuh"
#include "attention/score/mask.cuh"

namespace jfa::attention::fp8 {

struct ScaledTile : Tile {
  float logit_scale;  // Positive.
  float value_scale;
  bool negates_queries;  // The softmax needs a positive scale, so the queries take its sign.

  __device__ void find_scales(const Params& params) {
    const Problem& problem = params.problem;
    const int64_t kv = int64_t{batch} * problem.kv_heads + kv_head;
    auto read = [](const float* scales, int64_t index) { return scales ? __ldg(scales + index) : 1.0f; };
    const float scale = read(params.query_scale, kv * problem.heads_per_kv + query_heads.begin) *
                        read(params.key_scale, kv) * problem.scale;
    constexpr float kSmallest = 1e-30f;  // Not 0, which would make NaN of a hidden score. NaN stays NaN.
    logit_scale = fabsf(scale) < kSmallest ? kSmallest : fabsf(scale);
    negates_queries = scale < 0;
    value_scale = read(params.value_scale, kv);
  }
};

template <class Entry>
class Forward {
  using Config = ForwardConfig<Entry>;
  static constexpr int kKeyDim = Config::kKeyDim, kValueDim = Config::kValueDim;
  static constexpr int kKeys = Config::kBlockKeys, kStages = Entry::kRow.stages;
  static constexpr int kRunBlocks = blocks_in_run(Entry::kRow);
  static_assert(kStages >= 2, "A step holds its own keys and the values of the step before.");
  static_assert(sizeof(SweptRows<kValueDim>) == swept_bytes(Entry::kRow));

 public:
  static constexpr int kConsumers = Config::kTileQueries / kWgmmaRows, kWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 24;
  using Turns = PingPong<kConsumers == 3 ? 3 : 1>;  // Two consumers are faster without taking turns.

  struct Arguments {
    Params params;
    ForwardSchedule schedule;
    Workspace workspace;
    CUtensorMap query, key;
  };

  struct Shared {
    SharedMatrix8<kWgmmaRows, kKeyDim> queries[kConsumers];
    SharedMatrix8<kKeys, kKeyDim> keys[kStages];
    TurnedValues<kKeys, kValueDim> values[kStages];
    union {  // A tile's output is written after its last merge.
      CarriedRows<kValueDim> carried;
      StagedRowWriter writer;
    } of_warp[kWarps];
    Pipeline<1> query_pipelines[kConsumers];
    Pipeline<kStages> key_pipeline, value_pipeline;
    TileQueue<ScaledTile> tiles;

    __device__ void init() {
      for (auto& pipeline : query_pipelines) pipeline.init(kWarpgroupWarps);
      key_pipeline.init(kWarps);
      value_pipeline.init(kWarps);
      tiles.init(kWarps + 1);
    }
  };

  __device__ static void schedule(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    shared.tiles.template fill<true>(
        args.schedule.order.count(), args.workspace.claimed_tiles,
        [&](int index, int part, ScaledTile& tile) {
          find_tile<Features::kPlain>(tile, problem, args.schedule, args.workspace, index, part);
          align_blocks(tile, Config::kTileQueries, kKeys);
          tile.find_unmasked(kConsumers, tile.own_rows);
          tile.find_scales(args.params);
        },
        [&](const Tile& tile) {
          for (int consumer = 0; consumer < kConsumers; ++consumer)
            prefetch_bytes<kKeyDim>(args.query, queries_of(problem, tile, consumer));
        });
  }

  __device__ static void produce(const Arguments& args, Shared& shared) {
    const Problem& problem = args.params.problem;
    cutlass::arch::wait_on_dependent_grids();  // The kernel before turns the values.
    uint32_t step = 0;
    uint32_t previous = 0;  // Of all turned blocks. Values are needed, and loaded, one step after their keys.
    auto load_values = [&] {
      load_block(shared.value_pipeline, shared.values, step - 1, args.workspace, previous);
    };

    for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release_alone(number++)) {
      const Tile& tile = shared.tiles[number];
      const int blocks = tile.blocks;
      RowsAt keys{tile.batch, tile.kv_head, tile.columns_end};
      const uint32_t first_of_head = (keys.batch * problem.kv_heads + keys.head) * args.workspace.key_blocks;
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ++step) {
        shared.tiles.request_next_in_time(blocks - block, blocks);
        keys.first_row -= kKeys;
        load_bytes(shared.key_pipeline, shared.keys, step, args.key, keys);
        if (step > 0) load_values();
        previous = first_of_head + unsigned(keys.first_row) / kKeys;
        // Last, because their stages come free last.
        for (int consumer = 0; block == 0 && consumer < kConsumers; ++consumer) {
          load_bytes(shared.query_pipelines[consumer], &shared.queries[consumer], number, args.query,
                     queries_of(problem, tile, consumer));
        }
      }
    }
    load_values();
  }

  __device__ static void run_spare_warp(const Arguments&, Shared&, int) {}

  __device__ __forceinline__ static void consume(const Arguments& args, Shared& shared, int warp) {
    Forward(args, shared, warp).run();
  }

 private:
  __device__ Forward(const Arguments& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), consumer_(warp / kWarpgroupWarps) {}

  __device__ __forceinline__ void run() {
    Turns::begin(consumer_);
    for (; shared_.tiles.wait(tile_); ++tile_) {
      const ScaledTile& tile = shared_.tiles[tile_];
      blocks_left_ = warp_uniform(tile.blocks);
      first_key_ = warp_uniform(tile.columns_end);
      unmasked_ = warp_uniform(tile.unmasked[consumer_]);
      shared_.query_pipelines[consumer_].wait(tile_);
      if (tile.negates_queries) negate_rows(shared_.queries[consumer_], warp_ % kWarpgroupWarps);
      bool starts_tile = true;
      do {
        const int blocks_after_run = max(blocks_left_ - kRunBlocks, 0);
        start_run(starts_tile);
        while (blocks_left_ > blocks_after_run) continue_run();
        starts_tile = false;
      } while (blocks_left_ > 0);
    }

    issue_weighted_values();
    const RowTotals totals{softmax_.finish(0), softmax_.finish(1)};
    wait_wgmma<0>(out_, weights_);
    end_run(totals, /*ends_tile=*/true);
    Turns::end(consumer_);
  }

  __device__ __forceinline__ void start_run(bool starts_tile) {
    const bool has_previous = step_ > 0;
    Fragment<kKeys> scores;
    issue_products(scores, has_previous);
    const RowTotals previous_run{softmax_.finish(0), softmax_.finish(1)};
    softmax_.start(shared_.tiles[tile_].logit_scale);
    wait_for_visible(scores);
    softmax_.raise_max(scores);

    wait_wgmma<0>(out_, weights_);
    if (has_previous) shared_.value_pipeline.release(step_ - 1);
    softmax_.weigh(scores, weights_);
    if (has_previous) end_run(previous_run, starts_tile);
    out_holds_sum_ = false;
    ++step_;
  }

  __device__ __forceinline__ void continue_run() {
    Fragment<kKeys> scores;
    issue_products(scores, /*has_values=*/true);
    wait_for_visible(scores);

    wait_wgmma<0>(out_, weights_);
    shared_.value_pipeline.release(step_ - 1);
    if (!softmax_.try_to_weigh(scores, weights_)) {
      const PerRow correction = softmax_.raise_max(scores);
      out_.for_each([&](float& sum, int r, int) { sum *= correction.values[r]; });
      softmax_.weigh(scores, weights_);
    }
    out_holds_sum_ = true;
    ++step_;
  }

  __device__ __forceinline__ void issue_products(Fragment<kKeys>& scores, bool has_values) {
    --blocks_left_;
    first_key_ -= kKeys;
    shared_.key_pipeline.wait(step_);
    Turns::wait(consumer_);
    issue_wgmma(scores, shared_.queries[consumer_].rows(),
                shared_.keys[shared_.key_pipeline.stage(step_)].rows());
    issue_weighted_values(has_values);
    Turns::signal(consumer_);
  }

  // Waits for the scores, and hides those that are not visible.
  __device__ __forceinline__ void wait_for_visible(Fragment<kKeys>& scores) {
    const Edges edges{!unmasked_.contains({first_key_, first_key_ + kKeys}), false};
    Visibility<kKeys> visible;
    if (edges.any()) visible = Visibility<kKeys>(rows(tile_).block(first_key_), edges);
    wait_wgmma<1>(scores);
    shared_.key_pipeline.release(step_);
    if (blocks_left_ == 0) shared_.query_pipelines[consumer_].release(tile_);
    if (edges.any()) visible.apply(scores);
  }

  // The very first step has no values yet. It multiplies whatever is in their stage, and the next step
  // overwrites the result; a product under a condition would make ptxas serialise them all.
  __device__ __forceinline__ void issue_weighted_values(bool loaded = true) {
    if (loaded) shared_.value_pipeline.wait(step_ - 1);
    issue_wgmma(out_, weights_, shared_.values[shared_.value_pipeline.stage(step_ - 1)], out_holds_sum_);
  }

  // Merges the run in `out_` with the tile's earlier ones. If it `ends_tile`, that is the tile before
  // `tile_`.
  __device__ __forceinline__ void end_run(RowTotals totals, bool ends_tile) {
    const uint32_t run = runs_ended_;
    runs_ended_ = ends_tile ? 0 : run + 1;
    auto& carried = shared_.of_warp[warp_].carried;
    const bool starts_sweep = run % kSweepRuns == 0;
    if (run >= kSweepRuns && (starts_sweep || ends_tile)) {
      auto* swept = reinterpret_cast<SweptRows<kValueDim>*>(args_.workspace.swept_rows);
      carried.merge_with(swept[blockIdx.x * kWarps + warp_], /*is_first=*/run == kSweepRuns);
    }
    PerRow to_means{totals.inverse_sum(0), totals.inverse_sum(1)};
    if (ends_tile) {
      if (run > 0) carried.merge_into(out_, to_means, totals);
      store_tile(tile_ - 1, to_means, totals);
    } else {
      carried.add(out_, to_means, totals, starts_sweep);
    }
  }

  // A sink comes last, so that it cannot push the keys' weights out of e4m3's range.
  __device__ __forceinline__ void store_tile(uint32_t tile, PerRow to_means, RowTotals totals) {
    const float value_scale = shared_.tiles[tile].value_scale;
    float factors[2], unused[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) factors[r] = totals.rows[r].sum == 0 ? 0 : value_scale * to_means.values[r];
    if (args_.params.sinks) {
      const float sink = __ldg(args_.params.sinks + rows(tile).block(0).head(0));
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] *= totals.merge(r, {sink, 1}).own;
    }
    rows(tile).store_statistics(totals, unused);
    rows(tile).store_out(shared_.of_warp[warp_].writer, out_, factors);
    shared_.tiles.release(tile);
    __syncwarp();  // Or the one thread's branch would join the others here, and make them look divergent.
  }

  __device__ ForwardRows<Config> rows(uint32_t tile) const {
    return {args_.params, args_.workspace, shared_.tiles[tile], warp_, 1};
  }

  const Arguments& args_;
  Shared& shared_;
  const int warp_, consumer_;

  uint32_t tile_ = 0, step_ = 0;  // Counted over the CTA's life.
  uint32_t runs_ended_ = 0;       // Of the tile whose sums are in `out_`.
  int blocks_left_, first_key_;
  Range unmasked_;

  Softmax<kKeys> softmax_;
  PackedFragment8<kKeys> weights_{};  // Of the previous step.
  Fragment<kValueDim> out_{};
  bool out_holds_sum_ = false;
};

}  // namespace jfa::attention::fp8

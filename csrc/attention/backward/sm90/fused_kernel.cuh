// The backward kernel. A tile is 128 keys, 64 for each compute warpgroup, and blocks of queries stream past
// it:
//
//   P^T  = exp(K Q^T - lse)            dV  += P^T dO
//   dS^T = P^T * (V dO^T - delta)      dK  += dS^T Q         dQ^T += K^T dS^T
//
// Computed transposed, P and dS are already laid out as the left operands of dV and dK. Only dQ, which sums
// over both warpgroups' keys, needs dS to pass through shared memory. It runs one step behind, so that
// neither warpgroup waits for the other and their products interleave.
#pragma once

#include "attention/backward/dkv_epilogue.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/sm90/dq_staging.cuh"
#include "attention/backward/sm90/dq_upkeep.cuh"
#include "attention/sm90/frame.cuh"

namespace jfa::attention::sm90 {

template <class Config>
class Backward {
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kDim, kQueries = Config::kBlockQueries;
  static constexpr bool kGeneral = Config::kGeneral;
  // Which gradients this pass makes. dQ comes only with dK.
  static constexpr bool kMakesDq = Config::kMakesDq, kMakesDk = Config::kMakesDk, kMakesDv = Config::kMakesDv;
  static constexpr bool kStaged = kMakesDq && Config::kStagesQueryGradient;
  static constexpr bool kKeepsDq = kMakesDq && Config::kKeepsDq;
  static constexpr bool kStagesSeeds = Config::kDropout == DropoutUse::kAlways;
  // Every barrier is slow to answer while products run, so dO shares the queries' unless it has fewer stages.
  static constexpr bool kOwnDOutPipeline = Config::kDOutStages < Config::kQueryStages;
  static_assert(!kOwnDOutPipeline || !kMakesDv);
  // The warpgroups split dQ^T by its rows, in slices of 64; if it has only one slice, by its queries.
  static constexpr int kSlices = larger(kDim / 128, 1), kSliceQueries = kDim == 64 ? kQueries / 2 : kQueries;
  static_assert(kQueries <= kSlotMargin && (!kStaged || kSlices == 1));

  using Position = QueryPosition<kQueries>;

 public:
  static constexpr int kConsumers = 2, kWarps = kConsumers * kWarpgroupWarps, kKeys = kConsumers * kWgmmaRows;
  static constexpr int kProducerRegisters = kKeepsDq ? 40 : 24;

  struct Arguments {
    BackwardParams params;
    BackwardSchedule schedule;
    DqUpkeep upkeep;
    BackwardWorkspace workspace;
    CUtensorMap query, key, value, d_out;
  };

  struct Shared {
    SharedMatrix<Element, kKeys, kDim> keys[1];
    SharedMatrix<Element, kQueries, kDim> queries[Config::kQueryStages], d_outs[Config::kDOutStages];
    OnlyIf<kMakesDk, SharedMatrix<Element, kKeys, kDim>[1]> values;
    OnlyIf<kMakesDq, SharedMatrix<Element, kQueries, kKeys>[2]> d_scores;
    OnlyIf<kStaged, StagedDq<kSliceQueries>[kConsumers]> shares;
    typename Config::RowWriter writers[kWarps];
    QueryStatistics<kQueries> statistics[Config::kQueryStages];  // These travel with the queries.
    OnlyIf<kStagesSeeds, StagedSeeds<kQueries>[Config::kQueryStages]> dropout_seeds;  // So do these.
    Pipeline<1> key_pipeline, value_pipeline;
    Pipeline<Config::kQueryStages> query_pipeline;
    Pipeline<Config::kDOutStages> d_out_pipeline;
    Pipeline<2> d_score_pipeline;  // Never released: see take_step().
    TileQueue tiles;

    __device__ void init() {
      key_pipeline.init(kWarps);
      value_pipeline.init(kWarps);
      query_pipeline.init(kWarps);
      d_out_pipeline.init(kWarps);
      d_score_pipeline.init(kWarps, kWarps);
      tiles.init(kWarps + 1 + kStaged);
      if constexpr (kStaged) {
        for (auto& share : shares) share.init();
      }
    }
  };

  __device__ static void schedule(const Arguments& args, Shared& shared) {
    // The first claim waits for the kernel before, and the others touch global memory only once they have a
    // tile.
    shared.tiles.template fill<false>(
        args.schedule.order.count(), args.workspace.claimed_tiles + (kMakesDk ? 0 : 1),
        [&](int index, Tile& tile) {
          const Problem& problem = args.params.problem;
          tile = args.schedule.tile(problem, args.workspace.segment_ranges, index);
          tile.find_unmasked(kConsumers, Range::everything());
          if constexpr (kGeneral) {
            tile.bias_start = tile.start_in(problem.bias, problem);
            tile.mask_start = tile.start_in(problem.mask, problem);
            tile.d_bias_start = tile.start_in(args.params.d_bias, problem);
          }
          if constexpr (kKeepsDq) keeper(args).wait_until_zeroed(tile);
        },
        [&](const Tile& tile) {
          prefetch_rows<kDim>(args.key, keys_of(tile));
          if constexpr (kMakesDk) prefetch_rows<kDim>(args.value, keys_of(tile));
        });
  }

  __device__ static void load(const Arguments& args, Shared& shared) {
    uint32_t step = 0;
    for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release_alone(number++)) {
      const Tile& tile = shared.tiles[number];
      const int steps = tile.steps();
      Position at = Position::first(tile);
#pragma unroll 1
      for (int done = 0; done < steps; ++done, ++step, at = at.next(tile.query_heads)) {
        shared.tiles.request_next_in_time(steps - done, steps);
        load_queries(args, shared, tile, at, step);
        if (done > 0) continue;
        const RowsAt keys = keys_of(tile);
        if constexpr (kMakesDk) load_rows(shared.value_pipeline, shared.values, number, args.value, keys);
        load_rows(shared.key_pipeline, shared.keys, number, args.key, keys);
      }
    }
  }

  // The loader's two spare warps look after dQ. One adds the staged shares, and the other rounds finished
  // sums.
  __device__ static void run_spare_warp(const Arguments& args, Shared& shared, int spare) {
    if (spare == 1) {
      if constexpr (kKeepsDq) keeper(args).convert_finished_heads();
    } else if constexpr (kStaged) {
      uint32_t step = 0;
      for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release(number++)) {
        const Tile& tile = shared.tiles[number];
        if constexpr (kKeepsDq) keeper(args).zero_ahead_of(tile);
        add_staged_shares(args, shared, tile, step);
        if constexpr (kKeepsDq) keeper(args).announce_added(tile);
      }
    }
  }

  __device__ __forceinline__ static void consume(const Arguments& args, Shared& shared, int warp) {
    uint32_t step = 0;
    for (uint32_t number = 0; shared.tiles.wait(number); shared.tiles.release(number++)) {
      Backward(args, shared, warp, number, step).run_tile();
    }
  }

 private:
  __device__ static DqKeeper<Element, kDim> keeper(const Arguments& args) {
    return {args.params, args.schedule, args.upkeep, args.workspace};
  }

  // Keys past their length may hold anything, NaN too. Zeros stand in for them.
  __device__ static RowsAt keys_of(const Tile& tile) {
    return {tile.batch, tile.kv_head, tile.first_row < tile.band.rows.end ? tile.first_row : -kKeys};
  }

  __device__ static void load_queries(const Arguments& args, Shared& shared, const Tile& tile, Position at,
                                      uint32_t step) {
    const Problem& problem = args.params.problem;
    const RowsAt rows{tile.batch, tile.kv_head * problem.heads_per_kv + at.query_head, at.first_query};
    const int64_t slot = at.first_slot(problem, tile);
    auto& statistics = shared.statistics[shared.query_pipeline.stage(step)];
    uint64_t* barrier = shared.query_pipeline.acquire_for_copy(
        step, (kOwnDOutPipeline ? 1 : 2) * sizeof(shared.queries[0]) + sizeof(statistics) +
                  (kStagesSeeds ? sizeof(StagedSeeds<kQueries>) : 0));
    copy_rows(shared.queries[shared.query_pipeline.stage(step)], args.query, rows, barrier);
    cute::SM90_BULK_COPY_G2S::copy(args.workspace.offset + slot, barrier, statistics.offset,
                                   sizeof(statistics.offset));
    cute::SM90_BULK_COPY_G2S::copy(args.workspace.lse + slot, barrier, statistics.lse,
                                   sizeof(statistics.lse));
    cute::SM90_BULK_COPY_G2S::copy(args.workspace.delta + slot, barrier, statistics.delta,
                                   sizeof(statistics.delta));
    if constexpr (kStagesSeeds) {
      auto& words = shared.dropout_seeds[shared.query_pipeline.stage(step)];
      cute::SM90_BULK_COPY_G2S::copy(args.workspace.dropout_seeds + slot, barrier, &words, sizeof(words));
    }
    if constexpr (kOwnDOutPipeline) {
      prefetch_rows<kDim>(args.d_out, rows);
      load_rows(shared.d_out_pipeline, shared.d_outs, step, args.d_out, rows);
    } else {
      copy_rows(shared.d_outs[shared.query_pipeline.stage(step)], args.d_out, rows, barrier);
    }
  }

  // Where a warp's share of dQ^T belongs.
  __device__ static float* dq_address(const Arguments& args, const Tile& tile, Position at, int warp) {
    const Problem& problem = args.params.problem;
    const int consumer = warp / kWarpgroupWarps;
    const int64_t row = at.head(problem, tile) * (kDim / kWarpRows) +
                        slice_of(consumer, 0) * kWarpgroupWarps + warp % kWarpgroupWarps;
    const int slot = tile.slot_shift + at.first_query + query_half_of(consumer) * kSliceQueries;
    return args.workspace.d_query + (row * slot_count(problem.queries) + slot) * kWarpRows;
  }
  __device__ static int slice_of(int consumer, int slice) {
    return kDim == 64 ? 0 : consumer * kSlices + slice;
  }
  __device__ static int query_half_of(int consumer) { return kDim == 64 ? consumer : 0; }

  __device__ static void add_staged_shares(const Arguments& args, Shared& shared, const Tile& tile,
                                           uint32_t& step) {
    const Problem& problem = args.params.problem;
    DqSemaphore<1> order(problem, args.schedule, args.workspace, tile, 0);
    if constexpr (kKeepsDq) fence_global_for_tma();  // The zeros were ordinary stores.
    Position at{warp_uniform(Position::first(tile).first_query), warp_uniform(tile.query_heads.begin)};
#pragma unroll 1
    for (int left = warp_uniform(tile.steps()); left > 0; --left, ++step, at = at.next(tile.query_heads)) {
      const bool ordered = args.params.reproducible && at.query_head == 0;
      if (ordered) order.wait_to_add_from(at.first_query);
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        shared.shares[consumer].add(step, dq_address(args, tile, at, consumer * kWarpgroupWarps),
                                    int64_t{slot_count(problem.queries)} * kWarpRows);
      }
      if (ordered && at.first_query + kQueries != tile.columns_end) {
        order.announce_added_from<kConsumers>(at.first_query + kQueries);
      }
    }
    if (args.params.reproducible) order.finish();
  }

  __device__ Backward(const Arguments& args, Shared& shared, int warp, uint32_t number, uint32_t& step)
      : args_(args),
        shared_(shared),
        tile_(shared.tiles[number]),
        warp_(warp),
        consumer_(warp / kWarpgroupWarps),
        number_(number),
        step_(step) {}

  __device__ __forceinline__ void run_tile() {
    const Problem& problem = args_.params.problem;
    const int steps = warp_uniform(tile_.steps());
    const Range query_heads = warp_uniform(tile_.query_heads),
                unmasked = warp_uniform(tile_.unmasked[consumer_]);
    const int key = tile_.first_row + warp_ * kWarpRows + fragment_row(0);
    Position at{warp_uniform(Position::first(tile_).first_query), query_heads.begin}, previous = at;
    if constexpr (kStagesSeeds) row_seeds_ = RowSeeds(Block<kQueries, true>{problem, tile_, {key, key + 8}});
    shared_.key_pipeline.wait(number_);
    if constexpr (kMakesDk) shared_.value_pipeline.wait(number_);

#pragma unroll 1
    for (int done = 0; done < steps; ++done, ++step_, previous = at, at = at.next(query_heads)) {
      const Block<kQueries, true> block{
          problem, tile_, {key, key + 8}, {at.query_head, at.query_head}, at.first_query};
      const bool on_edge = !unmasked.contains({at.first_query, at.first_query + kQueries});
      take_step(block, on_edge, done == 0, done + 1 == steps, previous);
    }

    if constexpr (kMakesDq) {
      shared_.d_score_pipeline.wait(step_ - 1);
      start_query_gradient();
      wait_wgmma<0>(d_query_);
    }
    shared_.key_pipeline.release(number_);
    if constexpr (kMakesDq) add_query_gradient(previous);
    if constexpr (kMakesDk)
      store<KeyGradient::kKey>(d_key_, kGeneral ? scale_of(problem, tile_) : problem.scale);
    if (kMakesDq && !kStaged && args_.params.reproducible) order().finish();
    if constexpr (kMakesDv) store<KeyGradient::kValue>(d_value_, dropout_gain<Config::kDropout>(problem));
  }

  __device__ __forceinline__ void take_step(const Block<kQueries, true>& block, bool on_edge, bool first,
                                            bool last, Position previous) {
    auto& queries = shared_.queries[shared_.query_pipeline.stage(step_)];
    auto& d_out = shared_.d_outs[shared_.d_out_pipeline.stage(step_)];
    const auto& statistics = shared_.statistics[shared_.query_pipeline.stage(step_)];
    Fragment<kQueries> weights, d_scores;
    PackedFragment<Element, kQueries> packed_weights, packed_d_scores;

    shared_.query_pipeline.wait(step_);
    const QueryOffsets<kQueries> offsets(statistics.offset);
    const SharedColumnValues<float, Config::kPairsAhead> lse(statistics.lse);
    issue_wgmma(weights, shared_.keys[0].template rows<kWgmmaRows>(consumer_), queries.rows());
    if constexpr (kOwnDOutPipeline) shared_.d_out_pipeline.wait(step_);
    if constexpr (kMakesDk)
      issue_wgmma(d_scores, shared_.values[0].template rows<kWgmmaRows>(consumer_), d_out.rows());
    BackwardScores<kQueries, kGeneral> scores(block, on_edge);
    const bool has_offsets = offsets.any();

    wait_wgmma<kMakesDk ? 1 : 0>(weights);
    scores.apply_options(weights);
    if (has_offsets) offsets.subtract_from(weights, scores.scale());
    scores.to_weights(weights, lse);
    const auto dropout = make_dropout(block);
    if constexpr (kMakesDk) {
      const SharedColumnValues<float, Config::kPairsAhead> delta(statistics.delta);
      wait_wgmma<0>(d_scores);
      if (last) shared_.value_pipeline.release(number_);
      if constexpr (kOwnDOutPipeline) shared_.d_out_pipeline.release(step_);
      scores.to_d_scores(d_scores, weights, delta, dropout, args_.params.d_bias);
      packed_d_scores.assign(d_scores);
    } else {
      dropout.apply(weights);
    }
    if constexpr (kMakesDv) packed_weights.assign(weights);

    if constexpr (kMakesDq) {
      // A warp publishes its dS once it has finished with the one before, so this also frees the other slot.
      if (!first) shared_.d_score_pipeline.wait(step_ - 1);
      write_d_scores(packed_d_scores);
      // A tile's first step has no dS behind it. It multiplies whatever is in the slot and drops the result;
      // a product under a condition would make ptxas serialise them all.
      start_query_gradient();
    }
    if constexpr (kMakesDv) issue_wgmma(d_value_, packed_weights, d_out.columns(), !first);
    if constexpr (kMakesDk) issue_wgmma(d_key_, packed_d_scores, queries.columns(), !first);
    if constexpr (kMakesDq) {
      cutlass::arch::fence_view_async_shared();  // For dS. It is slow, so it runs under the products.
      wait_wgmma<kMakesDv ? 2 : 1>(d_query_);
      shared_.d_score_pipeline.commit_by_warp(step_);
      if (!first) add_query_gradient(previous);
    }
    if constexpr (kMakesDk) wait_wgmma<0>(d_key_, packed_d_scores);
    if constexpr (kMakesDv) wait_wgmma<0>(d_value_, packed_weights);
    shared_.query_pipeline.release(step_);
  }

  // Writes this warp's 16 keys of dS^T to shared memory, as [query, key].
  __device__ __forceinline__ void write_d_scores(const PackedFragment<Element, kQueries>& d_scores) {
    // Each 8 lanes give the rows of one 8 x 8 matrix. The swizzle repeats every 8 queries.
    const int query = lane_index() / 16 * 8 + lane_index() % 8,
              key = warp_ * kWarpRows + lane_index() / 8 % 2 * 8;
    Element* row = shared_.d_scores[shared_.d_score_pipeline.stage(step_)].vector(query, key);
#pragma unroll
    for (int i = 0; i < kQueries / 16; ++i) {
      const uint32_t* words = d_scores.words + 4 * i;
      cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3],
                                    *reinterpret_cast<cute::uint128_t*>(row + 16 * i * kBoxWidth));
    }
  }

  // These two are for the step before this one.
  __device__ __forceinline__ void start_query_gradient() {
    auto& d_scores = shared_.d_scores[shared_.d_score_pipeline.stage(step_ - 1)];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      issue_wgmma(d_query_[slice], shared_.keys[0].template columns<kWgmmaRows>(slice_of(consumer_, slice)),
                  d_scores.template rows<kSliceQueries>(query_half_of(consumer_)));
    }
  }

  __device__ __forceinline__ void add_query_gradient(Position at) {
    if constexpr (kStaged) {
      shared_.shares[consumer_].leave(step_ - 1, warp_ % kWarpgroupWarps, d_query_[0]);
    } else {
      if (args_.params.reproducible && at.query_head == 0) {
        if (at.first_query + kQueries != tile_.columns_end)
          order().template announce_added_from<0>(at.first_query + kQueries);
        order().wait_to_add_from(at.first_query);
      }
      float* sums = dq_address(args_, tile_, at, warp_);
      const int64_t slice_stride = int64_t{slot_count(args_.params.problem.queries)} * kWgmmaRows;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        add_from_registers(sums + slice * slice_stride, d_query_[slice]);
    }
  }

  __device__ __forceinline__ auto make_dropout(const Block<kQueries, true>& block) const {
    if constexpr (kStagesSeeds) {
      return StagedDropout<kQueries, Config::kPairsAhead>(
          block.problem, row_seeds_, shared_.dropout_seeds[shared_.query_pipeline.stage(step_)].values);
    } else {
      return Dropout<kQueries, Config::kDropout>(block.problem, [&] { return block; });
    }
  }

  __device__ DqSemaphore<kWarps> order() const {
    return {args_.params.problem, args_.schedule, args_.workspace, tile_, warp_};
  }

  template <KeyGradient Which>
  __device__ __forceinline__ void store(const Fragment<kDim>& gradient, float factor) {
    store_key_gradient<Element, Which>(args_.params, args_.workspace, args_.schedule.head_splits, tile_,
                                       warp_, shared_.writers[warp_], gradient, factor);
  }

  const Arguments& args_;
  Shared& shared_;
  const Tile& tile_;
  const int warp_, consumer_;
  const uint32_t number_;  // Tiles and steps are counted over the block's life.
  uint32_t& step_;
  RowSeeds row_seeds_;
  Fragment<kDim> d_key_, d_value_;
  Fragment<kSliceQueries> d_query_[kSlices];
};

}  // namespace jfa::attention::sm90

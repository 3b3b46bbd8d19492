// The scan of the state over the chunks of a piece, and of its gradient in reverse. params.h has the
// formulas, and operands.cuh the last two of these roles:
//
//   role       who                     does                             waits for
//   consumers  one warpgroup, or two   carry 64 columns of the state    the producers to store a chunk's
//              for a summary           each through a chunk             operands
//   producers  a thread for each       make the right operands          a chunk's inputs; the consumers to
//              channel, in a team                                       free a stage of operands
//   copier     one thread              loads inputs and stores          the producers to free a stage of
//                                      results, with TMA                inputs; the consumers' results
//
// The state's columns are independent. A consumer keeps its own in registers, transposed, so every product
// has its left operand in registers and no warp needs another's result.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kda/sm90/operands.cuh"

namespace jfa::kda::sm90 {

template <class Config, ScanKind Which>
struct Scan {
  using Element = typename Config::Element;
  using Chunk = sm90::Chunk<Config>;
  using Producer = sm90::Producer<Config, Which>;
  using Shared = typename Producer::Shared;
  static constexpr int kDim = Config::kDim;
  static constexpr bool kReverse = Which == ScanKind::kReverse, kSummary = Which == ScanKind::kSummary;
  static_assert(Which != ScanKind::kReverseSummary, "That is the reverse scan, without `saves`.");

  // A summary has the columns of Z, and then those of M.
  static constexpr int kConsumers = kSummary ? 2 : 1, kCtasPerPiece = kDim / kWgmmaRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;

  // At dimension 128 each role is whole warpgroups, and the copier's gives its registers to the others.
  static constexpr bool kTradesRegisters = Producer::kWarps == kWarpgroupWarps;
  // The forward scan has most operands to make, and moves least memory.
  static constexpr int kProducerTeams = kTradesRegisters && Which == ScanKind::kForward ? 2 : 1;
  static constexpr int kCopierWarp = kConsumerWarps + kProducerTeams * Producer::kWarps;

  struct Registers {
    int consumer, producer, copier;
  };
  static constexpr Registers kRegisters = kSummary              ? Registers{176, 128, 32}
                                          : kProducerTeams == 2 ? Registers{192, 144, 32}
                                                                : Registers{232, 232, 40};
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
    const Steps<kReverse> steps(piece, kReverse || Which == ScanKind::kReplay);

    if (threadIdx.x == 0) {
      shared.inputs_pipeline.init(Producer::kWarps);
      shared.operands_pipeline.init(kConsumerWarps, Producer::kWarps);
      shared.values_pipeline.init(kConsumerWarps);
      shared.piece = piece;
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (warp < kConsumerWarps) {
      trade_registers<kRegisters.consumer>();
      // A thread's two rows stand for adjacent columns of the state, which it moves as one.
      const int column = (part * kConsumerWarps + warp) * kWarpRows + 2 * fragment_row(0);
      const bool is_transition = kSummary && part * kConsumerWarps + warp >= kDim / kWarpRows;
      Consumer{p, steps, column % kDim, is_transition}.run(shared);
    } else if (warp < kCopierWarp) {
      trade_registers<kRegisters.producer>();
      const unsigned own = warp - kConsumerWarps;
      Producer::template run<kProducerTeams>(p, shared, steps.count, own / Producer::kWarps,
                                             own % Producer::kWarps);
    } else {
      trade_registers<kRegisters.copier>();
      if (warp == kCopierWarp && cute::elect_one_sync()) Producer::copy(p, shared, steps);
    }
  }

 private:
  template <int Count>
  __device__ __forceinline__ static void trade_registers() {
    constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
    if constexpr (kTradesRegisters && Count > kAtLaunch) cutlass::arch::warpgroup_reg_alloc<Count>();
    if constexpr (kTradesRegisters && Count < kAtLaunch) cutlass::arch::warpgroup_reg_dealloc<Count>();
  }

  using Operands = sm90::Operands<kDim, Which>;
  using Values = typename Producer::Values;

  // In these fragments, a row is a value and a column is a channel or a token.
  using State = Fragment<kDim>;
  using Tokens = Fragment<kChunk>;

  // Calls f(first row's value, second row's value, column).
  template <int Columns, class F>
  __device__ __forceinline__ static void for_each_column(Fragment<Columns>& x, F f) {
#pragma unroll
    for (int c = 0; c < Columns / 4; ++c) f(x(0, c), x(1, c), fragment_column(c));
  }

  template <int Columns>
  __device__ __forceinline__ static Fragment<Columns> scaled(Fragment<Columns> x, const float* factors) {
    x.for_each([&](float& value, int, int c) { value *= factors[fragment_column(c)]; });
    return x;
  }

  struct Consumer {
    const ScanParams& p;
    const Steps<kReverse>& steps;
    int value;  // This thread's first.
    bool is_transition;
    State state{};

    __device__ __forceinline__ void run(Shared& shared) {
      const Piece& piece = shared.piece;
      if (is_transition) {
        state.for_each([&](float& x, int r, int c) { x = fragment_column(c) == value + r; });
      } else if (piece.first) {
        for_each_column(state, [&](float& low, float& high, int channel) {
          const float2 pair = reinterpret_cast<const float2&>(piece.first[channel * kDim + value]);
          low = pair.x, high = pair.y;
        });
      }
      for (int step = 0; step < steps.count; ++step) {
        const Chunk chunk(p, steps.batch, steps.head, steps.index(step));
        Values& values = shared.values[step % Producer::kValueStages];
        shared.operands_pipeline.wait(step);
        if constexpr (kReverse) {
          step_back(shared.operands[step % Producer::kStages], values, chunk);
        } else {
          step_forward(shared.operands[step % Producer::kStages], values, chunk);
        }
        shared.operands_pipeline.release(step);
        shared.values_pipeline.release(step);
      }
      if (float* last = is_transition ? piece.transition : piece.last) {
        for_each_column(state, [&](float low, float high, int channel) {
          store_whole(last + channel * kDim + value, float2{low, high});
        });
      }
    }

    // Loads, stores and the state's decay stand between a product's issue and its wait, where they are free.
    __device__ __forceinline__ void step_forward(const Operands& operands, Values& values,
                                                 const Chunk& chunk) {
      Fragment<Operands::kReadRows> read;
      issue_read(read, operands);
      if constexpr (kSummary) wait_wgmma<0>(read);  // It is short of registers, and has a second consumer.
      if (Which == ScanKind::kReplay && chunk.is_first_of_pair()) save_state(chunk, p.states);
      state = scaled(state, operands.decay);
      fence_operand(state);
      wait_wgmma<0>(read);
      Tokens residual = load_tokens(values);
      residual.for_each([&](float& x, int r, int c) { x += read(r, c); });

      Tokens errors = solve(operands, residual, [] {});
      LeftOperand u(scaled(errors, operands.beta));
      if constexpr (Which == ScanKind::kForward) {
        Tokens out;
        issue_tf32(out, u, operands.scores, false);
        issue_tf32(state, u, operands.update[0], true);
        wait_wgmma<1>(out);
        out.for_each([&](float& x, int r, int c) { x += read(r, Tokens::kColumns + c); });
        store_tokens(values, out);
      } else {
        issue_tf32(state, u, operands.update[0], true);
        if constexpr (Which == ScanKind::kReplay) save_tokens(chunk, p.errors, errors);
      }
      wait_wgmma<0>(state);
    }

    __device__ __forceinline__ void step_back(const Operands& operands, Values& values, const Chunk& chunk) {
      Tokens d_u;
      issue_read(d_u, operands);
      LeftOperand d_out(load_tokens(values));
      issue_tf32(d_u, d_out, operands.scores, true);
      if (p.saves && !chunk.is_first_of_pair()) save_state(chunk, p.d_states);
      state = scaled(state, operands.decay);
      fence_operand(state);
      wait_wgmma<0>(d_u);

      Tokens solved = solve(operands, d_u, [&] { issue_tf32(state, d_out, operands.update[1], true); });
      Tokens d_v = scaled(solved, operands.beta);
      LeftOperand left(d_v);
      issue_tf32(state, left, operands.update[0], true);
      if (p.saves) save_tokens(chunk, p.solved_d_u, solved), store_tokens(values, d_v);
      wait_wgmma<0>(state);
    }

    __device__ __forceinline__ void issue_read(Fragment<Operands::kReadRows>& read,
                                               const Operands& operands) {
#pragma unroll
      for (int tile = 0; tile < Producer::kWarps; ++tile) {
        LeftOperand left(state, tile * kWarpThreads);
        issue_tf32(read, left, operands.read[tile], tile > 0);
      }
    }

    // Applies the inverse, which gives E or Y. Going back, one more product is issued meanwhile.
    template <class Issue>
    __device__ __forceinline__ Tokens solve(const Operands& operands, const Tokens& x, Issue issue) {
      LeftOperand left(x);
      Fragment<2 * kChunk> parts;
      issue_tf32(parts, left, operands.inverse, false);
      issue();
      wait_wgmma<kReverse ? 1 : 0>(parts);
      Tokens solved;
      solved.for_each([&](float& sum, int r, int c) { sum = parts(r, c) + parts(r, Tokens::kColumns + c); });
      return solved;
    }

    __device__ uint32_t& word_of(Values& values, int c) const {
      const unsigned column = value % Producer::kValues;
      Element* first = values.vector(fragment_column(c % 2), column / 8 * 8) + column % 8;
      return reinterpret_cast<uint32_t&>(first[c / 2 * 8 * kBoxWidth]);  // The swizzle repeats every 8 rows.
    }

    __device__ __forceinline__ Tokens load_tokens(Values& values) const {
      Tokens tokens;
#pragma unroll
      for (int c = 0; c < Tokens::kColumns; ++c) {
        const float2 pair = unpack_pair<Element>(is_transition ? 0 : word_of(values, c));
        tokens(0, c) = pair.x, tokens(1, c) = pair.y;
      }
      return tokens;
    }

    __device__ __forceinline__ void store_tokens(Values& values, const Tokens& tokens) const {
#pragma unroll
      for (int c = 0; c < Tokens::kColumns; ++c)
        word_of(values, c) = pack_pair<Element>(tokens(0, c), tokens(1, c));
      cutlass::arch::fence_view_async_shared();
    }

    __device__ __forceinline__ void save_tokens(const Chunk& chunk, float* array,
                                                const Tokens& tokens) const {
      constexpr int kRowWords = kBoxWidth / 2;
      const int first_row = (chunk.is_first_of_pair() ? 0 : kChunk) + column_of(fragment_column(0));
      uint32_t* rows = chunk.saved_tokens(array) + (value / kBoxWidth * kPair + first_row) * kRowWords;
#pragma unroll
      for (int c = 0; c < Tokens::kColumns; ++c) {
        const uint32_t word = pack_pair<bfloat16_t>(tokens(0, c), tokens(1, c));
        const float2 rounded = unpack_pair<bfloat16_t>(word);
        uint32_t* to = rows + c * kRowWords + (value / 2 % kRowWords ^ 4 * c);
        to[0] = word;
        to[kPair * kDim / 2] = pack_pair<bfloat16_t>(tokens(0, c) - rounded.x, tokens(1, c) - rounded.y);
      }
    }

    // In bfloat16 whatever the inputs are, for its range. These enter no sum that cancels.
    __device__ __forceinline__ void save_state(const Chunk& chunk, uint32_t* array) const {
      const auto word = [&](int c) { return pack_pair<bfloat16_t>(state(0, c), state(1, c)); };
      uint2* first = chunk.state_words(array, fragment_column(0), value);
#pragma unroll
      for (int c = 0; c < State::kColumns; c += 2) store_whole(first + c * kDim, uint2{word(c), word(c + 1)});
    }
  };
};

}  // namespace jfa::kda::sm90

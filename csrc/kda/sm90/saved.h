// What the Hopper kernels keep in the workspace. They take chunks in pairs, and save one state for each pair.
#pragma once

#include "kda/pieces.h"
#include "runtime/dtype.h"

namespace jfa::kda::sm90 {

constexpr int kPair = 2 * kChunk;  // In tokens.
static_assert(kPieceAlignment % kPair == 0);

JFA_HOST_DEVICE int pairs(const Params& p) { return divide_up(p.chunks(), 2); }

// With one decay a head, whether the scans are by_head/'s, which make their own matrices. They multiply a
// state in the inputs' type, and float16 lacks the range for that.
constexpr bool scans_by_head(DType dtype) { return dtype == DType::kBfloat16; }

// What any other scan needs of a chunk, beside its inputs. With N = (I + A beta)^-1 A, the inverse of the
// forward scan is I - N beta, and that of the reverse scan I - beta N.
struct alignas(16) ChunkMatrices {
  // P on and below the diagonal, and N transposed above it. The padding serves reads along either axis.
  float entries[kChunk][kChunk + 1];
  float beta[kChunk];
  float decay[kChunk];  // exp(g), with one decay a head in float16.
};

}  // namespace jfa::kda::sm90

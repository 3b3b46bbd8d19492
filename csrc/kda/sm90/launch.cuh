// How the Hopper kernels are launched.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "kda/passes.cuh"
#include "kda/sm90/by_channel/consumer.cuh"
#include "kda/sm90/by_channel/gradients.cuh"
#include "kda/sm90/by_channel/matrices.cuh"
#include "kda/sm90/by_head/consumer.cuh"
#include "kda/sm90/by_head/gradients.cuh"
#include "kda/sm90/scan.cuh"
#include "runtime/launch.h"

namespace jfa::kda::sm90 {

template <class Body, class Arguments>
__global__ void __launch_bounds__(Body::kThreads, Body::kMinCtas)
    kda_kernel(const __grid_constant__ Arguments p) {
  constexpr bool kScans = std::is_same_v<Arguments, ScanParams>;
  if (kScans && p.share == Share::kFirst) cutlass::arch::launch_dependent_grids();
  Body::run(p);
  // A summary does not end before the scan beside it. Any CTA but the last would keep its SM from others.
  if (kScans && p.share == Share::kRest && blockIdx.x == gridDim.x - 1)
    cutlass::arch::wait_on_dependent_grids();
}

template <class Body, class Arguments>
cudaError_t launch_body(const Arguments& p, int ctas_per_head, cudaStream_t stream, bool overlaps = false) {
  constexpr size_t kBytes = sizeof(typename Body::Shared), kReservedBytes = 1024;
  static_assert(Body::kMinCtas * (kBytes + kReservedBytes) <= kMaxSharedBytes + kReservedBytes);
  const LaunchShape shape{p.batch * p.heads * ctas_per_head, Body::kThreads, kBytes, overlaps};
  return launch(kda_kernel<Body, Arguments>, shape, stream, p);
}

// As passes.cuh wants them.
template <class Entry>
struct Kernels {
  using C = Config<Entry>;
  static constexpr int kDim = C::kDim;
  static constexpr bool kOverlaps = true;

  static cudaError_t matrices(const Params& p, cudaStream_t stream) {
    if (!p.one_decay) return launch_matrices<by_channel::Matrices<C, false>>(p, stream);
    if constexpr (!kScansByHead) return launch_matrices<by_channel::Matrices<C, true>>(p, stream);
    return cudaSuccess;
  }

  template <ScanKind Which>
  static cudaError_t scan(const Params& p, cudaStream_t stream) {
    constexpr bool kSaves = Which != ScanKind::kReverseSummary;
    using Traits = ScanTraits<C, kSaves ? Which : ScanKind::kReverse>;
    if constexpr (kScansByHead) {
      if (p.one_decay) return launch_scan<Scan<by_head::Consumer<Traits>>>(p, kSaves, stream);
    }
    return launch_scan<Scan<by_channel::Consumer<Traits>>>(p, kSaves, stream);
  }

  static cudaError_t gradients(const Params& p, cudaStream_t stream) {
    const int ctas = pairs(p) * Pair<C>::kCtasPerPair;
    if (!p.one_decay) return launch_body<by_channel::Gradients<C>>(p, ctas, stream);
    JFA_RETURN_IF_ERROR(cudaMemsetAsync(p.d_g, 0, sizeof(float) * p.batch * p.length * p.heads, stream));
    return launch_body<by_head::Gradients<C>>(p, ctas, stream);
  }

 private:
  static constexpr bool kScansByHead = scans_by_head(Entry::kRow.dtype);

  template <class Body>
  static cudaError_t launch_matrices(const Params& p, cudaStream_t stream) {
    MappedParams arguments{p, {}, {}, {}};
    JFA_RETURN_IF_ERROR(map_keys(arguments, kDim, Body::kChannels));
    return launch_body<Body>(arguments, pairs(p), stream);
  }

  template <class Body>
  static cudaError_t launch_scan(const Params& p, bool saves, cudaStream_t stream) {
    ScanParams arguments{{p, {}, {}, {}}, {}, {}, saves};
    JFA_RETURN_IF_ERROR(map_keys(arguments, kDim, Body::Producer::kCopiedChannels));
    const auto map_values = [&](CUtensorMap& map, const void* array) {
      return array ? make_chunk_map(map, array, p, p.heads, kDim, Body::Traits::kValues) : cudaSuccess;
    };
    JFA_RETURN_IF_ERROR(map_values(arguments.values_map, Body::kReverse ? p.d_out : p.v));
    JFA_RETURN_IF_ERROR(map_values(arguments.results_map, Body::kReverse ? p.d_v : p.out));
    const bool overlaps = p.share == Share::kRest && (Body::kSummary || !saves);
    return launch_body<Body>(arguments, p.pieces * Body::kCtasPerPiece, stream, overlaps);
  }
};

template <class Entry>
cudaError_t launch_forward(const Params& p, const Plan&, cudaStream_t stream) {
  return run_forward<Kernels<Entry>>(p, stream);
}

template <class Entry>
cudaError_t launch_backward(const Params& p, const Plan&, cudaStream_t stream) {
  return run_backward<Kernels<Entry>>(p, stream);
}

}  // namespace jfa::kda::sm90

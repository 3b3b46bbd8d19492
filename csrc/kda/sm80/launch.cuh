// How this family launches its kernels. kda/passes.cuh has their order.
#pragma once

#include "kda/passes.cuh"
#include "kda/sm80/gradients.cuh"
#include "kda/sm80/matrices.cuh"
#include "kda/sm80/scan.cuh"

namespace jfa::kda::sm80 {

template <class Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kMinCtas)
    kda_kernel(const __grid_constant__ Params p) {
  Body::run(p);
}

template <class Body>
cudaError_t launch_body(const Params& p, int ctas_per_head, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(typename Body::Shared);
  static_assert(kBytes <= kMaxSm80SharedBytes);
  return launch(kda_kernel<Body>, {p.batch * p.heads * ctas_per_head, Body::kThreads, kBytes}, stream, p);
}

template <class Config>
struct Kernels {
  static constexpr int kDim = Config::kDim;
  static constexpr bool kOverlaps = false;

  static cudaError_t matrices(const Params& p, cudaStream_t stream) {
    return launch_body<Matrices<Config>>(p, p.chunks(), stream);
  }

  template <ScanKind Which>
  static cudaError_t scan(const Params& p, cudaStream_t stream) {
    return launch_body<Scan<Config, Which>>(p, p.pieces * Scan<Config, Which>::kCtasPerPiece, stream);
  }

  static cudaError_t gradients(const Params& p, cudaStream_t stream) {
    return launch_body<Gradients<Config>>(p, p.chunks(), stream);
  }
};

template <class Entry>
cudaError_t launch_forward(const Params& p, const Plan&, cudaStream_t stream) {
  return run_forward<Kernels<Config<Entry>>>(p, stream);
}

template <class Entry>
cudaError_t launch_backward(const Params& p, const Plan&, cudaStream_t stream) {
  return run_backward<Kernels<Config<Entry>>>(p, stream);
}

}  // namespace jfa::kda::sm80

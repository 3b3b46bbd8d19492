// How a kernel is launched, and the kernels of the forward pass, in order.
#pragma once

#include "kda/sm80/matrices.cuh"
#include "kda/sm80/scan.cuh"
#include "runtime/launch.h"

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

template <class Config, ScanKind Which>
cudaError_t launch_scan(const Params& p, cudaStream_t stream) {
  return launch_body<Scan<Config, Which>>(p, Scan<Config, Which>::kCtasPerHead, stream);
}

template <class Entry>
cudaError_t launch_forward(const Params& p, const Plan&, cudaStream_t stream) {
  using C = Config<Entry>;
  JFA_RETURN_IF_ERROR(launch_body<Matrices<C>>(p, p.chunks(), stream));
  return launch_scan<C, ScanKind::kForward>(p, stream);
}

}  // namespace jfa::kda::sm80

// The kernels of each pass, in order. The backward pass recomputes the states from the inputs, so the forward
// pass saves nothing.
#pragma once

#include "kda/sm80/gradients.cuh"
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

template <class Config>
cudaError_t launch_forward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(launch_body<Matrices<Config>>(p, p.chunks(), stream));
  return launch_scan<Config, ScanKind::kForward>(p, stream);
}

template <class Config>
cudaError_t launch_backward(const Params& p, cudaStream_t stream) {
  JFA_RETURN_IF_ERROR(launch_body<Matrices<Config>>(p, p.chunks(), stream));
  JFA_RETURN_IF_ERROR((launch_scan<Config, ScanKind::kReplay>(p, stream)));
  JFA_RETURN_IF_ERROR((launch_scan<Config, ScanKind::kReverse>(p, stream)));
  return launch_body<Gradients<Config>>(p, p.chunks(), stream);
}

}  // namespace jfa::kda::sm80

// The kernels of the backward pass, in order. It recomputes the states, so the forward pass saves nothing.
#pragma once

#include "kda/sm80/gradients.cuh"
#include "kda/sm80/launch.cuh"

namespace jfa::kda::sm80 {

template <class Entry>
cudaError_t launch_backward(const Params& p, const Plan&, cudaStream_t stream) {
  using C = Config<Entry>;
  JFA_RETURN_IF_ERROR(launch_body<Matrices<C>>(p, p.chunks(), stream));
  JFA_RETURN_IF_ERROR((launch_scan<C, ScanKind::kReplay>(p, stream)));
  JFA_RETURN_IF_ERROR((launch_scan<C, ScanKind::kReverse>(p, stream)));
  return launch_body<Gradients<C>>(p, p.chunks(), stream);
}

}  // namespace jfa::kda::sm80

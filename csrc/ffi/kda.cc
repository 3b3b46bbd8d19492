// The handlers of chunk_kda and of its gradient.
#include <limits>

#include "ffi/call.h"
#include "kda/params.h"

namespace jfa::kda {
namespace {

// What both passes take, and the sizes that they check their other buffers against.
struct Call {
  Params params{};
  ffi::DataType dtype;
  int64_t length, dim, chunks;

  Call(Buffers& buffers, float scale) : dtype(buffers["q"].element_type()) {
    const Shape sizes = buffers.split_batch("q", 2);
    if (buffers.batch_shape().empty()) fail("q has no axis of heads");
    length = sizes[0], dim = sizes[1], chunks = divide_up(length, kChunk);

    // Tokens, blocks and offsets within a chunk take 32 bits; other offsets take 64.
    constexpr int64_t kLargest = std::numeric_limits<int32_t>::max() - kChunk;
    const int64_t heads = buffers.batch_shape().back(), all_heads = buffers.batch_size();
    if (all_heads < 1 || length < 1 ||
        std::max({length, 2 * all_heads * chunks, kChunk * heads * dim}) > kLargest) {
      fail("q has shape " + to_string(shape_of(buffers["q"])) + ", which is empty or too large");
    }
    params.batch = all_heads / heads, params.heads = heads, params.length = length;
    params.scale = scale;
    params.q = buffers.required("q", dtype, {length, dim});
    params.k = buffers.required("k", dtype, {length, dim});
    params.v = buffers.required("v", dtype, {length, dim});
    params.g = buffers.required<float>("g", ffi::F32, {length, dim});
    params.beta = buffers.required<float>("beta", ffi::F32, {length});
    params.initial_state = buffers.optional<float>("initial_state", ffi::F32, {dim, dim});
    params.matrices = buffers.required<float>("matrices", ffi::F32, {chunks, kMatrices, kChunk, kChunk});
  }

  void launch(const std::string& pass, cudaStream_t stream) const {
    launch_kernel(best_kernel(pass, dtype_name(dtype) + "/d" + std::to_string(dim)), params, stream);
  }
};

ffi::Error forward(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view operand_names, std::string_view result_names, float scale) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    Call call(buffers, scale);
    auto& [p, dtype, length, dim, chunks] = call;
    p.out = buffers.required("out", dtype, {length, dim});
    p.final_state = buffers.required<float>("final_state", ffi::F32, {dim, dim});
    call.launch("kda_forward", stream);
  });
}

ffi::Error backward(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    std::string_view operand_names, std::string_view result_names, float scale) {
  return report_errors([&] {
    Buffers buffers(operands, results, operand_names, result_names);
    Call call(buffers, scale);
    auto& [p, dtype, length, dim, chunks] = call;
    p.d_out = buffers.required("d_out", dtype, {length, dim});
    p.d_final_state = buffers.optional<float>("d_final_state", ffi::F32, {dim, dim});
    p.d_q = buffers.required("d_q", dtype, {length, dim});
    p.d_k = buffers.required("d_k", dtype, {length, dim});
    p.d_v = buffers.required("d_v", dtype, {length, dim});
    p.d_g = buffers.required<float>("d_g", ffi::F32, {length, dim});
    p.d_beta = buffers.required<float>("d_beta", ffi::F32, {length});
    p.d_initial_state = buffers.optional<float>("d_initial_state", ffi::F32, {dim, dim});
    p.errors = buffers.required<float>("errors", ffi::F32, {chunks, kChunk, dim});
    p.solved_d_u = buffers.required<float>("d_writes", ffi::F32, {chunks, kChunk, dim});
    p.states = buffers.required<uint32_t>("states", ffi::BF16, {chunks, dim * dim});
    p.d_states = buffers.required<uint32_t>("d_states", ffi::BF16, {chunks, dim * dim});
    call.launch("kda_backward", stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kForwardHandler, forward, bind_named_buffers().Attr<float>("scale"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackwardHandler, backward, bind_named_buffers().Attr<float>("scale"),
                       {ffi::Traits::kCmdBufferCompatible});

const HandlerRegistration forward_registration("jfa_kda_forward", kForwardHandler);
const HandlerRegistration backward_registration("jfa_kda_backward", kBackwardHandler);

}  // namespace
}  // namespace jfa::kda

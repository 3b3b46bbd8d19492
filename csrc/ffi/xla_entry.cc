// Where XLA calls in. Beside the handler's own attributes, jax_flashattn/_core/custom_call.py passes:
//
//   target             the handler's name
//   operands, results  the buffers' names, separated by commas; the last result is the workspace
//   replaced           optional: for each result, the operand that it overwrites, or nothing
//   plan               the name of the plan to run, or empty for the rule's choice
#include "ffi/xla_entry.h"

#include <cuda_runtime_api.h>

#include "ffi/handler.h"
#include "ffi/placement.h"
#include "xla/ffi/api/ffi.h"

namespace jfa {
namespace {

namespace ffi = xla::ffi;

DType from_xla(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::F32:
      return DType::kFloat32;
    case ffi::BF16:
      return DType::kBfloat16;
    case ffi::F16:
      return DType::kFloat16;
    case ffi::F8E4M3FN:
      return DType::kFloat8E4m3fn;
    case ffi::S32:
      return DType::kInt32;
    case ffi::U32:
      return DType::kUint32;
    case ffi::PRED:
      return DType::kBool;
    default:
      return DType::kOther;
  }
}

std::string_view read_text(const ffi::Dictionary& attributes, std::string_view name) {
  const auto text = attributes.get<std::string_view>(name);
  if (!text.has_value()) fail("the program was lowered by another version; lower or export it again");
  return *text;
}

std::string_view pop_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  return name;
}

void add_attributes(Call& call, const ffi::Dictionary& attributes) {
  for (auto at = attributes.begin(); at != attributes.end(); ++at) {
    const std::string_view name = *at;
    if (name == "target" || name == "operands" || name == "results" || name == "plan") continue;
    if (name == "replaced") continue;
    if (attributes.isa<bool>(at)) {
      call.add_attribute(name, *attributes.get<bool>(name));
    } else if (attributes.isa<int32_t>(at)) {
      call.add_attribute(name, *attributes.get<int32_t>(name));
    } else if (attributes.isa<float>(at)) {
      call.add_attribute(name, *attributes.get<float>(name));
    } else {
      call.add_attribute(name, std::string(read_text(attributes, name)));
    }
  }
}

// Returns the workspace. Fails if a buffer is misaligned, or if a result overlaps another buffer.
Placement add_buffers(Call& call, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      const ffi::Dictionary& attributes) {
  std::vector<Placement> placements;
  auto add = [&](std::string_view name, const ffi::AnyBuffer& buffer, bool is_result) {
    placements.push_back(
        {name, reinterpret_cast<uintptr_t>(buffer.untyped_data()), buffer.size_bytes(), is_result});
    if (name == "workspace") return;
    call.add_buffer(name, {from_xla(buffer.element_type()),
                           {buffer.dimensions().begin(), buffer.dimensions().end()},
                           buffer.untyped_data()});
  };
  std::string_view names = read_text(attributes, "operands");
  for (size_t i = 0; i < operands.size(); ++i)
    add(pop_name(names), operands.get<ffi::AnyBuffer>(i).value(), false);
  names = read_text(attributes, "results");
  std::string_view replaced = attributes.contains("replaced") ? read_text(attributes, "replaced") : "";
  for (size_t i = 0; i < results.size(); ++i) {
    add(pop_name(names), *results.get<ffi::AnyBuffer>(i).value(), true);
    const std::string_view operand = pop_name(replaced);
    const uintptr_t address = placements.back().address;
    std::erase_if(placements, [&](const Placement& x) { return x.name == operand && x.address == address; });
  }

  if (const auto fault = find_misplacement(placements)) fail(*fault);
  if (placements.empty() || placements.back().name != "workspace")
    fail("the last result is not the workspace");
  return placements.back();
}

// XLA makes a call's device current before it runs the handler.
Gpu current_gpu() {
  auto query = [](cudaDeviceAttr attribute) {
    int device, value;
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&value, attribute, device);
    if (status != cudaSuccess)
      throw std::runtime_error(std::string("querying the GPU: ") + cudaGetErrorString(status));
    return value;
  };
  return {10 * query(cudaDevAttrComputeCapabilityMajor) + query(cudaDevAttrComputeCapabilityMinor),
          query(cudaDevAttrMultiProcessorCount)};
}

// The rule is applied here, since only now is it known how XLA has split the batch. Python sized the
// workspace for the choice on an even split. On another split, or another kind of GPU, a later plan may have
// to serve.
const Plan& choose(const std::vector<Plan>& plans, std::string_view pinned, size_t workspace_bytes) {
  for (const Plan& plan : plans) {
    if (!launchers().contains(plan.kernel) || plan.workspace_bytes > int64_t(workspace_bytes)) continue;
    if (pinned.empty() || plan.name() == pinned) return plan;
  }
  fail((pinned.empty() ? "no kernel of this build" : "the plan " + std::string(pinned) + " no longer") +
       " serves the call on this GPU; lower the program on the machine that runs it");
}

// No exception may cross into XLA.
ffi::Error run(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Dictionary attributes) try {
  const std::string_view target = read_text(attributes, "target");
  Call call;
  add_attributes(call, attributes);
  const Placement workspace = add_buffers(call, operands, results, attributes);
  const auto handler = read_call(target, call);
  const std::vector<Plan> plans = handler->plan(current_gpu());
  handler->launch(choose(plans, read_text(attributes, "plan"), workspace.bytes),
                  reinterpret_cast<void*>(workspace.address), stream);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jax_flashattn: ") + error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_flashattn: ") + error.what());
}

XLA_FFI_DEFINE_HANDLER(
    kEntry, run,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace

void* xla_entry() { return reinterpret_cast<void*>(kEntry); }

}  // namespace jfa

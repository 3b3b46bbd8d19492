// What an operator provides for each of its custom-call targets.
#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "ffi/call.h"
#include "runtime/gpu.h"
#include "runtime/registry.h"

namespace jfa {

// Its constructor takes a `Call&`, and reads and checks all of it. No method allocates on the GPU or
// synchronises.
class Handler {
 public:
  virtual ~Handler() = default;

  // Every way to run the call on that GPU, built or not, the best by rule first.
  virtual std::vector<Plan> plan(Gpu gpu) const = 0;

  virtual void launch(const Plan& plan, void* workspace, Stream stream) const = 0;
};

inline auto& handlers() {
  static std::map<std::string_view, std::unique_ptr<Handler> (*)(Call&)> by_target;
  return by_target;
}

template <class SomeHandler>
struct HandlerRegistration {
  explicit HandlerRegistration(std::string_view target) {
    handlers()[target] = [](Call& call) -> std::unique_ptr<Handler> {
      return std::make_unique<SomeHandler>(call);
    };
  }
};

inline std::unique_ptr<Handler> read_call(std::string_view target, Call& call) {
  if (!handlers().contains(target)) fail("there is no handler named " + std::string(target));
  auto handler = handlers().at(target)(call);
  call.check_all_read();
  return handler;
}

// The dtype of the operand that decides a kernel's.
inline DType read_kernel_dtype(Call& call, std::string_view name) {
  const DType dtype = call[name].dtype;
  if (dtype != DType::kBfloat16 && dtype != DType::kFloat16) {
    throw Unsupported("the inputs are " + std::string(name_of(dtype)),
                      "Pass bfloat16 or float16; in a Flax module, set dtype=jnp.bfloat16");
  }
  return dtype;
}

}  // namespace jfa

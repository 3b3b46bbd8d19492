// What this build holds. Kernels and handlers add themselves while the library loads, so CMake alone decides
// which exist. Afterwards both tables are read-only, and so safe to share between threads.
#pragma once

#include <any>
#include <map>
#include <string>

namespace jfa {

// Launch functions by name, such as "attention_forward/sm90/bfloat16/d128".
inline std::map<std::string, std::any>& kernels() {
  static std::map<std::string, std::any> table;
  return table;
}

// XLA FFI handlers by custom-call target.
inline std::map<std::string, void*>& handlers() {
  static std::map<std::string, void*> table;
  return table;
}

struct KernelRegistration {
  template <class Launch>
  KernelRegistration(const char* name, Launch* launch) {
    kernels()[name] = launch;
  }
};

struct HandlerRegistration {
  template <class Handler>
  HandlerRegistration(const char* target, Handler* handler) {
    handlers()[target] = reinterpret_cast<void*>(handler);
  }
};

}  // namespace jfa

#pragma once

namespace jfa {

// The XLA_FFI_Handler that serves every target.
void* xla_entry();

}  // namespace jfa

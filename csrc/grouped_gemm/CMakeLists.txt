set(FORM_product kForward)
set(FORM_transposed_product kDgrad)
set(FORM_outer_product kWgrad)

foreach(dtype IN LISTS JAX_FLASHATTN_DTYPES)
  foreach(form product transposed_product outer_product)
    set(config "grouped::sm90::Config<${ELEMENT_${dtype}}, grouped::Pass::${FORM_${form}}")
    add_kernel(NAME grouped_gemm/sm90/${dtype}/${form} HEADER grouped_gemm/sm90/launch.cuh
               FILE grouped_gemm_${dtype}
               LAUNCH "grouped::sm90::launch_grouped_gemm<${config}, false>>")
    add_kernel(NAME grouped_gemm/sm90/${dtype}/${form}_general HEADER grouped_gemm/sm90/launch.cuh
               FILE grouped_gemm_${dtype}
               LAUNCH "grouped::sm90::launch_grouped_gemm<${config}, true>>")

    # One sm80 kernel has the registers for both.
    set(config "grouped::sm80::Config<${ELEMENT_${dtype}}, grouped::Pass::${FORM_${form}}>")
    foreach(variant ${form} ${form}_general)
      add_kernel(NAME grouped_gemm/sm80/${dtype}/${variant} HEADER grouped_gemm/sm80/launch.cuh
                 FILE grouped_gemm_${dtype}
                 LAUNCH "grouped::sm80::launch_grouped_gemm<${config}>")
    endforeach()
  endforeach()
endforeach()

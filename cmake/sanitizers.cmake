# katydid_sanitize(TARGET) instruments a target as KATYDID_SANITIZE asks. The SIMD kernels and xgrammar are left out:
# instrumented, they are too slow to run a real model or to compile a grammar within its time limit.

set(KATYDID_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as address,undefined or thread")

if(KATYDID_SANITIZE)
  add_link_options(-fsanitize=${KATYDID_SANITIZE})
endif()

function(katydid_sanitize target)
  if(KATYDID_SANITIZE)
    # Optimising instrumented code would take several times as long as the tests do.
    target_compile_options(${target} PRIVATE -fsanitize=${KATYDID_SANITIZE} -fno-sanitize-recover=all -O0 -g1)
  endif()
endfunction()

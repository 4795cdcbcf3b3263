file(GLOB sources CONFIGURE_DEPENDS *.cc)
katydid_library(cpu USES ops SOURCES ${sources})
# Optimised in every kind of build: nothing above this folder could be tried out otherwise.
target_compile_options(katydid_cpu PRIVATE -O2)

# Compiles the kernels once more, into namespace katydid::NAME, for vectors of LANES floats.
function(katydid_cpu_kernels name lanes)
  set(target katydid_cpu_${name})
  add_library(${target} OBJECT kernels/kernels.cc)
  target_link_libraries(${target} PRIVATE katydid_ops)
  target_compile_definitions(${target} PRIVATE KATYDID_SIMD=${name} KATYDID_LANES=${lanes})
  target_compile_options(${target} PRIVATE -O3 -fno-math-errno ${ARGN})
  target_sources(katydid_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

katydid_cpu_kernels(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  katydid_cpu_kernels(avx2 8 -mavx2 -mfma -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  katydid_cpu_kernels(avx512 16 ${avx512_flags})
  katydid_cpu_kernels(avx512_vnni 16 ${avx512_flags} -mavx512vnni)
endif()

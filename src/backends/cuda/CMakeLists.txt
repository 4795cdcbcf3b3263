if(NOT KATYDID_CUDA)
  katydid_library(cuda USES ops SOURCES absent.cc code_packing.cc index_plan.cc known_gpus.cc stand_in.cc step_graphs.cc
                                        library/absent.cc library/argument.cc)
  return()
endif()

find_package(CUDAToolkit 12.3 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu portable/*.cu library/*.cc library/*.cu)
list(FILTER sources EXCLUDE REGEX "absent\\.cc$")
katydid_library(cuda USES ops SOURCES ${sources})
set(targets katydid_cuda)

set(hopper 0)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  set(hopper 1)
  file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cc hopper/*.cu)
  add_library(katydid_hopper OBJECT ${hopper_sources})
  set_target_properties(katydid_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(katydid_hopper PRIVATE katydid_ops)
  target_sources(katydid_cuda PRIVATE $<TARGET_OBJECTS:katydid_hopper>)
  list(APPEND targets katydid_hopper)
endif()

# For whatever includes more of this folder than cuda_backend.h. All else compiles alike with and without CUDA, and
# so shares ccache's results.
add_library(katydid_cuda_internals INTERFACE)
target_compile_definitions(katydid_cuda_internals INTERFACE KATYDID_HOPPER=${hopper})
target_link_libraries(katydid_cuda_internals INTERFACE CUDA::cudart_static)

foreach(target IN LISTS targets)
  target_link_libraries(${target} PRIVATE katydid_cuda_internals)
  target_compile_options(
    ${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-warn-spills;-Xfatbin=-compress-all>")
endforeach()

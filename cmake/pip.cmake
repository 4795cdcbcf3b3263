# What ./run sees to for its own builds, for pip's: the system's packages, and whether to compile CUDA. It comes before
# project(), which would fail less clearly without a compiler.

# Runs shell code that may use scripts/build.sh, and stops with its message if it fails.
function(katydid_ask_scripts result code)
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env KATYDID_CUDA=${KATYDID_CUDA} bash -ec "source scripts/build.sh; ${code}"
    WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE remark
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_STRIP_TRAILING_WHITESPACE)
  # CMake would break the lines of a message that is not indented.
  string(REPLACE "run: " " katydid: " remark "${remark}")
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${remark}")
  elseif(remark)
    message(NOTICE "${remark}")
  endif()
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

katydid_ask_scripts(nvcc "check_source_packages; package_nvcc")
if(nvcc)
  katydid_ask_scripts(architectures "echo $package_architectures")
  set(KATYDID_CUDA ON CACHE BOOL "" FORCE)
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
  # The project would otherwise set its own default before CMake reads the variable.
  if(DEFINED ENV{CUDAARCHS})
    set(architectures "$ENV{CUDAARCHS}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU generations to compile for")
else()
  set(KATYDID_CUDA OFF CACHE BOOL "" FORCE)
endif()

# Ninja's own choice would not stop at what fits in memory.
if(NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  katydid_ask_scripts(jobs job_count)
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS compilers=${jobs})
  set(CMAKE_JOB_POOL_COMPILE compilers)
endif()

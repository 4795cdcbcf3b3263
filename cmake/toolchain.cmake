# Compiler and linker settings shared by every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# The fastest edit-and-test cycle: no optimisation and no debug information.
set(CMAKE_CXX_FLAGS_QUICK "-O0")

# Contraction would let the compiler fuse a multiply and an add in one loop and not in its twin, and results
# must not depend on which loop a token went through.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CXX>:-ffunction-sections;-fdata-sections;-fno-semantic-interposition>")
# A shared library passes strings and exceptions to its user, so the two must have one C++ runtime between them.
add_link_options("$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,SHARED_LIBRARY>>:-static-libstdc++;-static-libgcc>"
                 -Wl,--gc-sections)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
  if(SKBUILD)
    # pip unpacks the source in a new folder each time.
    list(PREPEND CCACHE_PROGRAM env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR})
  endif()
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold KATYDID_HAVE_MOLD)
if(KATYDID_HAVE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

find_package(Threads REQUIRED)

if(KATYDID_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "90a-real" CACHE STRING "GPU generations to compile for")
  enable_language(CUDA)
  # CMake knows nvcc's flag for C++20 only from version 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

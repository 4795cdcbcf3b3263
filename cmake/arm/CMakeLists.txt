# Cross-compiles test-backends for 64-bit Arm, and nothing else. Its libraries are headers alone, but for GoogleTest,
# whose source Debian and Ubuntu install.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_BUILD_TYPE Release)
project(katydid VERSION 0 LANGUAGES CXX)
get_filename_component(PROJECT_SOURCE_DIR ../.. ABSOLUTE)

include(../toolchain.cmake)
include(../sanitizers.cmake)
include(../targets.cmake)

add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
add_library(katydid_test_support INTERFACE)
target_link_libraries(katydid_test_support INTERFACE katydid_base gmock gtest_main)
add_library(katydid-tests OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/support/files.cc)

foreach(folder IN ITEMS src/base src/ops src/backends/cpu src/backends/cuda src/parallel tests/backends)
  add_subdirectory(${PROJECT_SOURCE_DIR}/${folder} ${folder})
endforeach()

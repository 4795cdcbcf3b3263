cmake_minimum_required(VERSION 3.22)
if(SKBUILD)
  include(cmake/pip.cmake)
endif()
project(katydid VERSION 0.1.0 LANGUAGES CXX)

option(KATYDID_CUDA "Compile the CUDA backend" OFF)
option(KATYDID_TESTS "Define the test programs" ${PROJECT_IS_TOP_LEVEL})

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug or Quick" FORCE)
endif()

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/targets.cmake)
include(cmake/xgrammar.cmake)
include(cmake/notices.cmake)

# In dependency order: a folder may use only those before it.
foreach(folder IN ITEMS src/base src/checkpoint src/text src/ops src/backends/cpu src/backends/cuda src/parallel
                        src/models src/cache src/engine src/server bench src/cli python examples)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(KATYDID_TESTS)
  add_subdirectory(tests)
endif()

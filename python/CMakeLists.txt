# The module katydid._native. pip builds it for a wheel. Any other build offers it, as the target katydid_python, once
# ./run has made the tests' environment, and lays the package out in this build folder.

if(NOT SKBUILD)
  set(environment ${PROJECT_SOURCE_DIR}/.venv)
  file(GLOB nanobind_ROOT CONFIGURE_DEPENDS ${environment}/lib/python*/site-packages/nanobind/cmake)
  if(NOT nanobind_ROOT OR KATYDID_SANITIZE OR NOT PROJECT_IS_TOP_LEVEL)
    return()
  endif()
  set(Python_EXECUTABLE ${environment}/bin/python)
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR " katydid: Python's headers are missing. On Debian or Ubuntu: apt-get install python3-dev")
  endif()
  return()
endif()
if(SKBUILD_SABI_COMPONENT AND NOT TARGET Python::SABIModule)
  # CMake has this from version 3.26. On Linux it is the same headers, and no library.
  add_library(Python::SABIModule INTERFACE IMPORTED)
  target_link_libraries(Python::SABIModule INTERFACE Python::Module)
endif()
find_package(nanobind 3.1 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc native/ops/*.cc)
nanobind_add_module(katydid_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP ${sources})
set(package ${CMAKE_CURRENT_BINARY_DIR}/katydid)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
set_target_properties(katydid_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package}
                                                LINK_DEPENDS ${exports})
target_link_libraries(katydid_python PRIVATE katydid_cli)
# xgrammar's source brings DLPack's header.
target_include_directories(katydid_python SYSTEM PRIVATE $<TARGET_PROPERTY:xgrammar,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_options(katydid_python PRIVATE LINKER:--version-script=${exports})

if(SKBUILD)
  install(TARGETS katydid_python DESTINATION katydid)
  katydid_install_notices(${SKBUILD_METADATA_DIR}/licenses ${NB_DIR})
  add_dependencies(katydid_python katydid_notices)
  return()
endif()

set_target_properties(katydid_python PROPERTIES EXCLUDE_FROM_ALL ON)
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} katydid/*.py katydid/*.pyi katydid/py.typed)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module} SYMBOLIC)
endforeach()

# katydid_library(NAME [USES name...] [SOURCES file...])
#
# Defines the static library katydid_NAME from SOURCES, by default every .cc file under the current folder. USES
# names the other libraries whose headers it may include; the build fails on any other include of ours.
function(katydid_library name)
  cmake_parse_arguments(argument "" "" "USES;SOURCES" ${ARGN})
  if(NOT argument_SOURCES)
    file(GLOB_RECURSE argument_SOURCES CONFIGURE_DEPENDS *.cc)
  endif()
  set(target katydid_${name})
  add_library(${target} STATIC ${argument_SOURCES})
  katydid_sanitize(${target})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include
                                              ${PROJECT_SOURCE_DIR})

  string(REGEX REPLACE "^${PROJECT_SOURCE_DIR}/(src/)?" "" prefix ${CMAKE_CURRENT_SOURCE_DIR})
  set(allowed katydid ${prefix})
  foreach(used IN LISTS argument_USES)
    target_link_libraries(${target} PUBLIC katydid_${used})
    get_target_property(inherited katydid_${used} KATYDID_ALLOWED_INCLUDES)
    list(APPEND allowed ${inherited})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  set_target_properties(${target} PROPERTIES KATYDID_ALLOWED_INCLUDES "${allowed}")

  list(JOIN allowed "|" allowed)
  add_custom_command(
    TARGET ${target} PRE_LINK VERBATIM
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR} -DALLOWED=${allowed}
            -P ${PROJECT_SOURCE_DIR}/cmake/check_includes.cmake)
endfunction()

# katydid_tests(NAME USES name...)
#
# Adds every .cc file under the current folder to katydid-tests, and defines test-NAME, which holds these alone
# and so builds sooner.
function(katydid_tests name)
  cmake_parse_arguments(argument "" "" "USES" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  list(TRANSFORM argument_USES PREPEND katydid_)
  set(objects katydid_${name}_tests)
  add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${objects} PUBLIC ${argument_USES} katydid_test_support)
  # Tests spend their time in the libraries; optimising them would only slow the build.
  target_compile_options(${objects} PRIVATE -O0)
  katydid_sanitize(${objects})
  add_executable(test-${name} EXCLUDE_FROM_ALL)
  target_link_libraries(test-${name} PRIVATE ${objects})
  target_link_libraries(katydid-tests PRIVATE ${objects})
endfunction()

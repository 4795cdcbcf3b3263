# Defines the static library xgrammar from the archive that requirements/xgrammar.txt pins. pip fetches it once for
# each user, and it is unpacked under .deps/, where ccache finds the same relative paths in every checkout.

set(KATYDID_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "xgrammar's source archive, for a build that cannot run pip")

function(katydid_unpack_xgrammar requirements name hash)
  set(archive ${KATYDID_XGRAMMAR_ARCHIVE})
  if(NOT archive)
    set(cache $ENV{HOME}/.cache/katydid)
    if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
      set(cache $ENV{XDG_CACHE_HOME}/katydid)
    endif()
    set(archive ${cache}/${name}.tar.gz)
    file(LOCK ${archive}.lock GUARD FUNCTION)
    if(NOT EXISTS ${archive})
      message(NOTICE "Downloading ${name} with pip")
      set(python python3)
      if(SKBUILD)
        set(python ${Python_EXECUTABLE})
      endif()
      execute_process(
        COMMAND ${python} -m pip download --quiet --disable-pip-version-check --no-deps --require-hashes
                --requirement ${requirements} --dest ${cache}
        RESULT_VARIABLE status)
      if(NOT status EQUAL 0)
        message(FATAL_ERROR "pip could not download ${name}. If you have ${name}.tar.gz, put it in ${cache}.")
      endif()
    endif()
  endif()
  file(SHA256 ${archive} found)
  if(NOT found STREQUAL hash)
    message(FATAL_ERROR "${archive} is not the archive that ${requirements} pins. Delete it and try again.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_SOURCE_DIR}/.deps
       PATTERNS ${name}/LICENSE ${name}/NOTICE ${name}/cpp ${name}/include ${name}/3rdparty/picojson
                ${name}/3rdparty/dlpack/include)
  file(TOUCH ${PROJECT_SOURCE_DIR}/.deps/${name}/unpacked)
endfunction()

function(katydid_define_xgrammar)
  set(requirements ${PROJECT_SOURCE_DIR}/requirements/xgrammar.txt)
  file(READ ${requirements} pin)
  string(REGEX MATCH "xgrammar==([0-9.]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
  set(name xgrammar-${CMAKE_MATCH_1})
  set(folder ${PROJECT_SOURCE_DIR}/.deps/${name})
  if(NOT EXISTS ${folder}/unpacked)
    katydid_unpack_xgrammar(${requirements} ${name} ${CMAKE_MATCH_2})
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${requirements} ${folder}/unpacked)

  file(GLOB sources ${folder}/cpp/*.cc ${folder}/cpp/converter_ext/*.cc ${folder}/cpp/support/*.cc)
  add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${sources})
  set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(xgrammar SYSTEM PUBLIC ${folder}/include ${folder}/3rdparty/dlpack/include
                                             PRIVATE ${folder}/3rdparty/picojson)
  target_compile_options(xgrammar PRIVATE -w)

  # src/text/grammar/supervision.cc takes over its messages and its operator new, and says why.
  target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
                                              XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
  add_custom_command(TARGET xgrammar POST_BUILD VERBATIM
                     COMMAND ${CMAKE_OBJCOPY} --redefine-sym _Znwm=katydid_supervised_new $<TARGET_FILE:xgrammar>)
endfunction()

katydid_define_xgrammar()

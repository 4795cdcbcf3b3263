find_path(KATYDID_CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
find_library(KATYDID_YAML libyaml-cpp.a REQUIRED)

file(GLOB commands CONFIGURE_DEPENDS *.cc)
list(FILTER commands EXCLUDE REGEX "/main\\.cc$")
katydid_library(cli USES bench server SOURCES ${commands})
target_include_directories(katydid_cli SYSTEM PRIVATE ${KATYDID_CLI11_INCLUDE_DIR})
target_link_libraries(katydid_cli PRIVATE ${KATYDID_YAML})
# Flags are read once, and optimising their parsers would only slow the build.
set_source_files_properties(command.cc config_file.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(katydid main.cc)
target_link_libraries(katydid PRIVATE katydid_cli)

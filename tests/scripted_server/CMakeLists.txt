add_executable(scripted-server EXCLUDE_FROM_ALL main.cc)
target_link_libraries(scripted-server PRIVATE katydid_server)
katydid_sanitize(scripted-server)
add_dependencies(katydid-tests scripted-server)

add_executable(template-probe EXCLUDE_FROM_ALL main.cc)
target_link_libraries(template-probe PRIVATE katydid_text)
add_dependencies(katydid-tests template-probe)

add_executable(checkpoint-probe EXCLUDE_FROM_ALL main.cc)
target_link_libraries(checkpoint-probe PRIVATE katydid_checkpoint)
add_dependencies(katydid-tests checkpoint-probe)

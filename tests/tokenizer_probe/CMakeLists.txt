add_executable(tokenizer-probe EXCLUDE_FROM_ALL main.cc)
target_link_libraries(tokenizer-probe PRIVATE katydid_text)
add_dependencies(katydid-tests tokenizer-probe)

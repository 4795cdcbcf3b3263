add_executable(example-chat EXCLUDE_FROM_ALL chat.cc)
target_link_libraries(example-chat PRIVATE katydid::katydid)

# Part of Katydid's build, and also a project of its own that uses an installed Katydid.
cmake_minimum_required(VERSION 3.22)
project(katydid_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(katydid REQUIRED)
endif()

add_executable(example-chat chat.cc)
target_link_libraries(example-chat PRIVATE katydid::katydid)

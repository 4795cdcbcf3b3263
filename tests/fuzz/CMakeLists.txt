# Defined in every build, so that the linter knows how to read them, but only `./run fuzz` can link them.
add_library(katydid_fuzz_harness OBJECT EXCLUDE_FROM_ALL harness.cc json_mutator.cc ../support/files.cc)
target_link_libraries(katydid_fuzz_harness PUBLIC katydid_base)

function(katydid_fuzzer name library)
  add_executable(fuzz-${name} EXCLUDE_FROM_ALL ${name}_fuzzer.cc ${ARGN})
  target_link_libraries(fuzz-${name} PRIVATE katydid_fuzz_harness katydid_${library})
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
endfunction()

# These few files need none of the hub client, which is most of their library.
set(checkpoint ${PROJECT_SOURCE_DIR}/src/checkpoint)
katydid_fuzzer(safetensors base ../support/safetensors_writer.cc ${checkpoint}/safetensors.cc
               ${checkpoint}/mapped_file.cc ${checkpoint}/weight_files.cc)
katydid_fuzzer(tokenizer text)
katydid_fuzzer(template text)
katydid_fuzzer(calls text)
katydid_fuzzer(requests server)

# Requests need an engine, but these parts of it read none, and instrumented they take long to build and to run.
if(CMAKE_BUILD_TYPE STREQUAL "Fuzz")
  foreach(library xgrammar katydid_checkpoint katydid_cpu katydid_models katydid_ops)
    target_compile_options(${library} PRIVATE -fno-sanitize=all -g0)
  endforeach()
endif()

find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(katydid_test_support STATIC EXCLUDE_FROM_ALL ${support_sources})
target_link_libraries(katydid_test_support PUBLIC katydid_base GTest::gmock GTest::gtest GTest::gtest_main)

add_executable(katydid-tests EXCLUDE_FROM_ALL)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

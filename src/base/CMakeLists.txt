find_package(nlohmann_json 3.10 REQUIRED)

katydid_library(base)
target_link_libraries(katydid_base PUBLIC nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(katydid_base PUBLIC KATYDID_VERSION="${PROJECT_VERSION}")

katydid_library(engine USES cache checkpoint cpu cuda grammar models parallel text)

# What other programs link. It shows them the public headers alone.
add_library(katydid_public INTERFACE)
target_include_directories(katydid_public INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(katydid_public INTERFACE cxx_std_20)
target_link_libraries(katydid_public INTERFACE $<LINK_ONLY:katydid_engine>)
add_library(katydid::katydid ALIAS katydid_public)

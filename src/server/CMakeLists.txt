# Beast and Asio are header-only.
find_path(KATYDID_BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)

katydid_library(server USES engine)
target_include_directories(katydid_server SYSTEM PRIVATE ${KATYDID_BOOST_INCLUDE_DIR})

# Beast and Asio are header-only.
find_path(KATYDID_BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)

katydid_library(server USES engine)
target_include_directories(katydid_server SYSTEM PRIVATE ${KATYDID_BOOST_INCLUDE_DIR})

# The chat page's files become string literals.
foreach(file page/chat.html page/chat.css page/chat.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT embedded/server/${file}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
endforeach()
target_include_directories(katydid_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)

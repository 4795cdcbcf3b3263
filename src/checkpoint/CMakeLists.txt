# Only the header: the library is loaded when something is fetched.
find_path(KATYDID_CURL_INCLUDE_DIR curl/curl.h REQUIRED)
find_library(KATYDID_PCRE2 libpcre2-8.a REQUIRED)

katydid_library(checkpoint USES base)
target_include_directories(katydid_checkpoint SYSTEM PRIVATE ${KATYDID_CURL_INCLUDE_DIR})
target_link_libraries(katydid_checkpoint PRIVATE ${KATYDID_PCRE2})

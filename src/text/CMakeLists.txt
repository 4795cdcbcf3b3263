# Static, so that the binary needs nothing installed where it runs.
find_library(KATYDID_PCRE2 libpcre2-8.a REQUIRED)
find_library(KATYDID_UTF8PROC libutf8proc.a REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/src/text/grammar/")
katydid_library(text USES base SOURCES ${sources})
target_link_libraries(katydid_text PRIVATE ${KATYDID_PCRE2} ${KATYDID_UTF8PROC})

add_subdirectory(grammar)

# Apart from the rest of text, so that only what serves requests waits for xgrammar to compile.
katydid_library(grammar USES text)
target_link_libraries(katydid_grammar PRIVATE xgrammar)

katydid_library(cuda USES ops SOURCES absent.cc)

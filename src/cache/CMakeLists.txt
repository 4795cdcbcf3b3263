katydid_library(cache USES base)

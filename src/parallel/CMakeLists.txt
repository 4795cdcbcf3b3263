katydid_library(parallel USES ops)

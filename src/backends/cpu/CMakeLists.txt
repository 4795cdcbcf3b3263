katydid_library(cpu USES ops)

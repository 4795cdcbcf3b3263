katydid_library(ops USES base)

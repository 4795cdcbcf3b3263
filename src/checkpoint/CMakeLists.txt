katydid_library(checkpoint USES base)

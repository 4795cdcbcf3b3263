katydid_library(models USES ops checkpoint)

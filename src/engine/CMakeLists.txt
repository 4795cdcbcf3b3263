katydid_library(engine USES cache checkpoint cpu cuda models text)

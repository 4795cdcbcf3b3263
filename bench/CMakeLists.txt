katydid_library(bench USES checkpoint engine server)

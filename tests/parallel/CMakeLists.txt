katydid_tests(parallel USES parallel)

katydid_tests(cache USES cache)

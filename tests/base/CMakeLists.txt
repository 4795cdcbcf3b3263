katydid_tests(base USES base)

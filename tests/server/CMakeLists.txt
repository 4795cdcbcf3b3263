katydid_tests(server USES server)

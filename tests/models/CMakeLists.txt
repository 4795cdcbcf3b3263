katydid_tests(models USES models cpu cuda parallel)

katydid_tests(bench USES bench)

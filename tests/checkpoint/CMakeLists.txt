katydid_tests(checkpoint USES checkpoint)

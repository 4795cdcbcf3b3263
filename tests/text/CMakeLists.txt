katydid_tests(text USES text)

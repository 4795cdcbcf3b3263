katydid_tests(engine USES engine)
add_dependencies(katydid-tests example-chat)

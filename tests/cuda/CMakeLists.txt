if(TARGET katydid_hopper)
  katydid_tests(cuda USES cuda cuda_internals)
endif()

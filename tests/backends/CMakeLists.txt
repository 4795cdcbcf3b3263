katydid_tests(backends USES cpu cuda)
# These make and compare hundreds of millions of numbers.
set_source_files_properties(matrix.cc product.cc rig.cc PROPERTIES COMPILE_OPTIONS -O2)

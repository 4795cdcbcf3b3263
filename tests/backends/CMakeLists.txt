katydid_tests(backends USES cpu cuda parallel)
# These make and compare hundreds of millions of numbers.
set_source_files_properties(latent_judge.cc latent_layer.cc matrix.cc product.cc rig.cc
                            PROPERTIES COMPILE_OPTIONS -O2)

katydid_library(ops USES base)
# Unoptimised, the reference would make the tests that lean on it take minutes.
set_source_files_properties(reference/reference_backend.cc reference/reference_rows.cc
                            reference/reference_sampling.cc host/float8.cc host/routing.cc
                            PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(reference/reference_delta.cc reference/reference_latent.cc host/codes.cc
                            PROPERTIES COMPILE_OPTIONS -O3)
# Lets the clamping of codes be vectorised.
set_property(SOURCE host/codes.cc APPEND PROPERTY COMPILE_OPTIONS -fno-trapping-math)

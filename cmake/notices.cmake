# katydid_install_notices(FOLDER [NANOBIND_FOLDER]) installs our licence, and those of all that is compiled in. The
# target katydid_notices writes them.
function(katydid_install_notices folder)
  set(script ${PROJECT_SOURCE_DIR}/scripts/notices.sh)
  set(notices ${PROJECT_BINARY_DIR}/NOTICES)
  add_custom_target(
    katydid_notices ALL VERBATIM BYPRODUCTS ${notices} COMMAND_EXPAND_LISTS
    COMMAND ${CMAKE_COMMAND} -E env NANOBIND=${ARGN} bash ${script}
            $<$<BOOL:${KATYDID_CUDA}>:${CMAKE_CUDA_COMPILER}> > ${notices})
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE ${notices} DESTINATION ${folder})
endfunction()

# The shared library, what `cmake --install` installs, and the tarball of the same files.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The public structs may grow in any minor version.
set(abi_version ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)

add_library(katydid_shared SHARED $<TARGET_OBJECTS:katydid_engine>)
set_target_properties(katydid_shared PROPERTIES OUTPUT_NAME katydid EXPORT_NAME katydid VERSION ${PROJECT_VERSION}
                                                SOVERSION ${abi_version} LINK_DEPENDS ${exports})
target_link_libraries(katydid_shared PRIVATE katydid_engine)
target_link_options(katydid_shared PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
target_compile_features(katydid_shared INTERFACE cxx_std_20)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/katydid)
install(TARGETS katydid)
install(TARGETS katydid_shared EXPORT katydid INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/katydid TYPE INCLUDE)
install(EXPORT katydid NAMESPACE katydid:: FILE katydidConfig.cmake DESTINATION ${config_folder})
write_basic_package_version_file(katydidConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/katydidConfigVersion.cmake DESTINATION ${config_folder})
install(FILES packaging/katydid.service DESTINATION lib/systemd/system)
katydid_install_notices(${CMAKE_INSTALL_DOCDIR})

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_FILE_NAME katydid-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
if(NOT KATYDID_CUDA)
  string(APPEND CPACK_PACKAGE_FILE_NAME -cpu)
endif()
# For scripts/package.sh.
file(WRITE ${PROJECT_BINARY_DIR}/package-name ${CPACK_PACKAGE_FILE_NAME}.tar.gz)
include(CPack)

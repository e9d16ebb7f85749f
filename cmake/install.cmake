# The C++ package: find_package(headwater), then link headwater::headwater.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/headwater)

install(TARGETS headwater EXPORT headwater-targets)
install(DIRECTORY include/headwater TYPE INCLUDE)
install(EXPORT headwater-targets NAMESPACE headwater:: DESTINATION ${package_dir})

configure_file(cmake/headwater-config.cmake.in headwater-config.cmake @ONLY)
write_basic_package_version_file(headwater-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/headwater-config.cmake ${PROJECT_BINARY_DIR}/headwater-config-version.cmake
        DESTINATION ${package_dir})

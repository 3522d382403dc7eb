# What `cmake --install` gives a C++ application: the library, the header and find_package(ssmrt).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ssmrt")
install(TARGETS ssmrt EXPORT ssmrt-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY runtime/include/ssmrt TYPE INCLUDE)
install(EXPORT ssmrt-targets NAMESPACE ssmrt:: DESTINATION "${package_dir}")
write_basic_package_version_file(ssmrt-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/ssmrt-config.cmake "${PROJECT_BINARY_DIR}/ssmrt-config-version.cmake"
        DESTINATION "${package_dir}")

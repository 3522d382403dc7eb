# What an application gets: the library, the headers and find_package(ssmrt). `cmake --install` puts
# them in a prefix. In the wheel, the package's own folder is that prefix.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

write_basic_package_version_file(ssmrt-config-version.cmake COMPATIBILITY SameMinorVersion)

# The arguments after `include` go to each install().
function(install_package name lib bin include)
  install(TARGETS ssmrt EXPORT ${name}
          LIBRARY DESTINATION "${lib}" ${ARGN}
          ARCHIVE DESTINATION "${lib}" ${ARGN}
          RUNTIME DESTINATION "${bin}" ${ARGN}
          INCLUDES DESTINATION "${include}")
  install(DIRECTORY custom_ops/csrc/include/ssmrt DESTINATION "${include}" ${ARGN})
  install(EXPORT ${name} NAMESPACE ssmrt:: FILE ssmrt-targets.cmake
          DESTINATION "${lib}/cmake/ssmrt" ${ARGN})
  install(FILES cmake/ssmrt-config.cmake "${PROJECT_BINARY_DIR}/ssmrt-config-version.cmake"
          DESTINATION "${lib}/cmake/ssmrt" ${ARGN})
endfunction()

install_package(prefix "${CMAKE_INSTALL_LIBDIR}" "${CMAKE_INSTALL_BINDIR}"
                "${CMAKE_INSTALL_INCLUDEDIR}")
install_package(wheel ssmrt/lib ssmrt/lib ssmrt/include COMPONENT wheel EXCLUDE_FROM_ALL)

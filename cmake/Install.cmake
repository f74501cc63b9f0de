# What cmake --install and cpack write: headers, and a package that works wherever it is moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/keel")
configure_package_config_file(cmake/keelConfig.cmake.in keelConfig.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR
  NO_CHECK_REQUIRED_COMPONENTS_MACRO)
# A program keeps working with every later release.
write_basic_package_version_file(keelConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/keel TYPE INCLUDE COMPONENT keel)
install(FILES cmake/keelComponents.cmake "${PROJECT_BINARY_DIR}/keelConfig.cmake"
  "${PROJECT_BINARY_DIR}/keelConfigVersion.cmake" DESTINATION "${package_dir}" COMPONENT keel)
install(FILES LICENSE TYPE DOC COMPONENT keel)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "keel-${PROJECT_VERSION}")
  set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}")
  set(CPACK_SOURCE_IGNORE_FILES "/build/" "/\\\\.git/" "/\\\\.deps/")
  include(CPack)
endif()

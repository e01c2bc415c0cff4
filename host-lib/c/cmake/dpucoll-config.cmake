# find_package(dpucoll), and then target_link_libraries(program PRIVATE dpucoll::dpucoll)
get_filename_component(_dpucoll_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_dpucoll_prefix "${_dpucoll_prefix}/../../.." ABSOLUTE)
if(NOT TARGET dpucoll::dpucoll)
  add_library(dpucoll::dpucoll SHARED IMPORTED)
  set_target_properties(dpucoll::dpucoll PROPERTIES
    IMPORTED_LOCATION "${_dpucoll_prefix}/lib/libdpucoll.so.0"
    IMPORTED_SONAME libdpucoll.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_dpucoll_prefix}/include")
endif()
unset(_dpucoll_prefix)

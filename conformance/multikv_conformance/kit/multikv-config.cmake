# find_package(multikv) defines the target multikv::kit. `multikv kit` prints this folder.
#
# nlohmann/json comes from the first of: MULTIKV_JSON_DIR, a folder with nlohmann/json.hpp in it;
# the project's target nlohmann_json::nlohmann_json; an installed package. index.h needs none.

if(TARGET multikv::kit)
  return()
endif()

if(MULTIKV_JSON_DIR)
  get_filename_component(_multikv_json "${MULTIKV_JSON_DIR}" ABSOLUTE)
  if(NOT EXISTS "${_multikv_json}/nlohmann/json.hpp")
    set(multikv_FOUND FALSE)
    set(multikv_NOT_FOUND_MESSAGE "MULTIKV_JSON_DIR: ${_multikv_json} has no nlohmann/json.hpp")
    return()
  endif()
elseif(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json QUIET)
endif()

add_library(multikv::kit INTERFACE IMPORTED)
target_compile_features(multikv::kit INTERFACE cxx_std_17)
target_include_directories(multikv::kit INTERFACE "${CMAKE_CURRENT_LIST_DIR}/include")
if(MULTIKV_JSON_DIR)
  target_include_directories(multikv::kit INTERFACE "${_multikv_json}")
elseif(TARGET nlohmann_json::nlohmann_json)
  target_link_libraries(multikv::kit INTERFACE nlohmann_json::nlohmann_json)
endif()

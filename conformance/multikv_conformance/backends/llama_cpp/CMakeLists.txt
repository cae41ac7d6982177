# llama.cpp's library and our shim, for the shortest build. build.py runs this.
cmake_minimum_required(VERSION 3.19)
project(multikv_llama_cpp C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_BUILD_TYPE None CACHE STRING "" FORCE)  # no optimization, and assertions stay
set(BUILD_SHARED_LIBS ON)
foreach(option LLAMA_ALL_WARNINGS GGML_ALL_WARNINGS GGML_ACCELERATE GGML_BLAS GGML_CCACHE
               GGML_CPU_REPACK GGML_LLAMAFILE GGML_METAL GGML_OPENMP)
  set(${option} OFF CACHE BOOL "" FORCE)
endforeach()
add_compile_options(-w -pipe)
add_subdirectory("${LLAMA_CPP}" llama.cpp EXCLUDE_FROM_ALL)

# Moves `group` on until none of its files has a static name that this file has too.
function(set_apart_from_namesakes source)
  file(STRINGS "${source}" lines REGEX "^static ")
  string(REGEX MATCHALL "static [^(=;]*[ *&][A-Za-z_0-9]+ *[(=]" names "${lines}")
  list(TRANSFORM names REPLACE "^.*[ *&]([A-Za-z_0-9]+) *.$" "\\1")
  foreach(name IN LISTS names)
    while(name IN_LIST names_in_${group})
      string(APPEND group _)
    endwhile()
  endforeach()
  set(names_in_${group} ${names_in_${group}} ${names} PARENT_SCOPE)
  set(group ${group} PARENT_SCOPE)
endfunction()

# Most of the time goes to headers, so files are compiled together. The caches are a group of their
# own, so that an edit to one is soon built.
option(TOGETHER "Compile llama.cpp's files in a few groups" ON)
if(TOGETHER)
  get_target_property(sources llama SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(source "${source}" ABSOLUTE BASE_DIR "${LLAMA_CPP}/src")
    if(source MATCHES "/models/[^/]*$")
      set(group models)
    elseif(source MATCHES "/llama-(kv-cache|memory)[^/]*$")
      set(group caches)
    elseif(source MATCHES "/(unicode|llama-(chat|grammar|quant|sampler|vocab))[^/]*$")
      set(group text)
    else()
      set(group core)
    endif()
    if(source MATCHES "\\.cpp$")
      set_apart_from_namesakes("${source}")
    endif()
    set_source_files_properties("${source}" TARGET_DIRECTORY llama
      PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${group})
  endforeach()
  set_target_properties(llama PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endif()

# Only these files take longer to run than to optimize.
set(cpu "${LLAMA_CPP}/ggml/src/ggml-cpu")
set_source_files_properties("${cpu}/ggml-cpu.c" "${cpu}/ops.cpp" "${cpu}/binary-ops.cpp"
  TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties("${cpu}/vec.cpp" TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_OPTIONS -O3)

# A target of its own, which shows in a second whether the shim fits llama.h.
add_library(fit OBJECT shim.cpp)
target_include_directories(fit PRIVATE "${LLAMA_CPP}/include" "${LLAMA_CPP}/ggml/include")
set_target_properties(fit PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(shim MODULE $<TARGET_OBJECTS:fit>)
target_link_libraries(shim PRIVATE llama)
set_target_properties(shim PROPERTIES PREFIX "" SUFFIX .so)

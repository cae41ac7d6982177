# A small engine that ctest checks through the kit. docs/cpp.md has the commands.
cmake_minimum_required(VERSION 3.16)
project(small_engine CXX)

find_package(multikv REQUIRED)

add_library(engine STATIC cache_index.cpp scheduler.cpp)
target_link_libraries(engine PUBLIC multikv::kit)

add_executable(check check.cpp)
target_link_libraries(check PRIVATE engine)

add_executable(demo demo.cpp)
target_link_libraries(demo PRIVATE engine)

enable_testing()
set(CHECK_OPTIONS "" CACHE STRING "More options of multikv check, such as --level=index")
add_test(NAME suite COMMAND multikv check --exec ./check ${CHECK_OPTIONS})
add_test(NAME claims COMMAND multikv claims ${PROJECT_SOURCE_DIR} --exec ./check)

add_test(NAME log COMMAND demo trace.jsonl)
add_test(NAME audit COMMAND multikv audit --strict trace.jsonl)
set_tests_properties(log PROPERTIES FIXTURES_SETUP trace)
set_tests_properties(audit PROPERTIES FIXTURES_REQUIRED trace)

# A project without Python commits vectors.jsonl, and keeps only the second of these tests.
add_test(NAME export COMMAND multikv vectors vectors.jsonl --exec ./check)
add_test(NAME vectors COMMAND check vectors.jsonl)
set_tests_properties(export PROPERTIES FIXTURES_SETUP vectors)
set_tests_properties(vectors PROPERTIES FIXTURES_REQUIRED vectors)

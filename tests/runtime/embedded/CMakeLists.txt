cmake_minimum_required(VERSION 3.25)
project(embedded LANGUAGES CXX)

find_package(ssmrt REQUIRED)
add_subdirectory(../../../examples/cpp example)
add_executable(pieces pieces.cc)
target_link_libraries(pieces PRIVATE ssmrt::ssmrt)
target_compile_options(pieces PRIVATE -Wall -Wextra -Werror)

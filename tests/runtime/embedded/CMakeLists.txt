cmake_minimum_required(VERSION 3.25)
project(embedded LANGUAGES CXX)

find_package(ssmrt REQUIRED)
add_executable(program ${PROGRAM}.cc)
target_link_libraries(program PRIVATE ssmrt::ssmrt)
target_compile_options(program PRIVATE -Wall -Wextra -Werror)

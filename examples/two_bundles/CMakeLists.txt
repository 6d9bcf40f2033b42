cmake_minimum_required(VERSION 3.16)
project(two_bundles LANGUAGES C)

add_subdirectory(out/tuned/src)
add_subdirectory(out/portable/src)

add_executable(two_bundles main.c)
target_link_libraries(two_bundles PRIVATE tuned::tuned portable::portable)

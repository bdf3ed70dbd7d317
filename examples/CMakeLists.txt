# The C++ examples, as a project of their own. See docs/guides/cpp.md for how to build it.
cmake_minimum_required(VERSION 3.25)
project(torchcairn_examples LANGUAGES C CXX)

find_package(torchcairn REQUIRED)

add_executable(trainer trainer.cc)
target_link_libraries(trainer PRIVATE torchcairn::torchcairn)

add_executable(resuming_trainer resuming_trainer.cc)
target_link_libraries(resuming_trainer PRIVATE torchcairn::torchcairn)

add_executable(actor_critic actor_critic.cc)
target_link_libraries(actor_critic PRIVATE torchcairn::torchcairn)

add_executable(swap_weights swap_weights.cc)
target_link_libraries(swap_weights PRIVATE torchcairn::torchcairn)

add_executable(server server.cc)
target_link_libraries(server PRIVATE torchcairn::torchcairn)

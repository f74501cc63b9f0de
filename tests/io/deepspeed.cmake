keel_unity(deepspeed_files deepspeed.cpp io/deepspeed/syntax_test.cpp io/deepspeed/keys_test.cpp
  io/deepspeed/batch_test.cpp io/deepspeed/schedule_test.cpp
  io/deepspeed/tensor_rules_test.cpp)
keel_suite(deepspeed ${deepspeed_files})
target_link_libraries(deepspeed_tests PRIVATE keel::deepspeed)
keel_unoptimised(deepspeed_tests)

if(KEEL_FUZZ)
  keel_program(config_fuzz fuzz/config_fuzz.cpp)
  target_link_libraries(config_fuzz PRIVATE keel::deepspeed)
  target_compile_options(config_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(config_fuzz PRIVATE -fsanitize=fuzzer)
  # Given as files, not as a corpus, so that the run starts alike each time and writes nothing.
  file(GLOB seeds CONFIGURE_DEPENDS fuzz/config_seeds/*)
  list(JOIN seeds "," seeds)
  add_test(NAME "fuzz:config" COMMAND config_fuzz -seed=1 -runs=1500 -timeout=20
    "-seed_inputs=${seeds}")
endif()

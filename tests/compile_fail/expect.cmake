# Runs COMMAND, which must fail with each of MESSAGES in some line.

execute_process(COMMAND ${COMMAND} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE output)
if(status EQUAL 0)
  message(FATAL_ERROR "the misuse compiled")
endif()
foreach(expected IN LISTS MESSAGES)
  string(REPLACE ".*" "[^\n]*" pattern "${expected}")
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "${output}\nno error says: ${expected}")
  endif()
endforeach()

# Fails if OBJECTS, which were compiled for ISA, hold code that a processor without it could come to run: a function
# that the linker may pick in place of the baseline's copy, or one that runs when the library is loaded.
list(FILTER OBJECTS EXCLUDE REGEX "\\.[gp]ch$") # precompiled headers
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "Found no functions in ${OBJECTS}")
endif()

string(LENGTH ${ISA} length)
list(FILTER functions EXCLUDE REGEX "${length}${ISA}") # the namespace, as it is mangled
list(FILTER functions EXCLUDE REGEX "__clang_call_terminate") # two calls, and no vector code
string(REGEX MATCHALL "_GLOBAL__sub_I[^\n]*" initialisers "${symbols}")

if(functions OR initialisers)
  string(JOIN "\n" leaks ${functions} ${initialisers})
  message(FATAL_ERROR "Compiled for ${ISA}, but outside its namespace:\n${leaks}")
endif()

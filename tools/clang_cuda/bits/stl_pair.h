// In CUDA sources, clang-tidy 14 crashes on libstdc++'s constrained std::pair. This selects the plain one.
#pragma once

#include <bits/utility.h>

#include <compare>

#pragma push_macro("__cpp_lib_concepts")
#undef __cpp_lib_concepts
#include_next <bits/stl_pair.h>
#pragma pop_macro("__cpp_lib_concepts")

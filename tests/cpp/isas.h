// A fixture that runs each test once on every instruction set, and skips those that the processor lacks.
#pragma once

#include <gtest/gtest.h>

#include "headwater/runtime.h"

namespace headwater::testing {

class OnEachIsa : public ::testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (!cpu_supports(GetParam())) GTEST_SKIP() << "this processor lacks the instruction set";
    set_settings({.cpu_isa = GetParam()});
  }

  void TearDown() override { set_settings(before_); }

 private:
  Settings before_ = settings();
};

inline const char* isa_name(const ::testing::TestParamInfo<CpuIsa>& info) {
  if (info.param == CpuIsa::kAvx512) return "avx512";
  return info.param == CpuIsa::kAvx2 ? "avx2" : "baseline";
}

}  // namespace headwater::testing

// NOLINTBEGIN(bugprone-macro-parentheses)
#define HW_SUITE_ON_EACH_ISA(suite)                                                                       \
  class suite : public OnEachIsa {};                                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(CpuIsa::kBaseline, CpuIsa::kAvx2, CpuIsa::kAvx512), \
                           isa_name)
// NOLINTEND(bugprone-macro-parentheses)

// The delta-rule family. python/headwater/_delta.py passes the arguments in the order in which they are read.
#include <cstddef>

#include "ffi.h"
#include "headwater/kda.h"

namespace headwater::ffi {
namespace {

struct Kda {
  explicit Kda(Arguments& args)
      : inputs{args.tensor("q"), args.tensor("k"), args.tensor("v"), args.tensor("g"), args.tensor("beta")} {
    options.initial_state = args.optional_tensor("initial_state");
    options.cu_seqlens = args.optional_tensor("cu_seqlens");
    options.gate = args.gate();
    if (!args.flag("gated")) options.gate.reset();
    options.scale = args.optional_number("scale");
    options.state_layout = args.choice<StateLayout>("state_layout");
    options.qk_l2norm = args.flag("qk_l2norm");
    options.beta_activation = args.choice<BetaActivation>("beta_activation");
  }

  KdaInputs inputs;
  KdaOptions options;
};

std::size_t saved_bytes(Arguments& args) {
  const auto [inputs, options] = Kda(args);
  return kda_saved_bytes(inputs, options);
}

std::size_t forward(Arguments& args) {
  const auto [inputs, options] = Kda(args);
  const KdaOutputs outputs{args.tensor("o"), args.optional_tensor("final_state"), args.buffer("saved")};
  const Buffer workspace = args.buffer("workspace");

  const std::size_t needed = kda_forward_workspace_bytes(inputs, options);
  if (workspace.bytes < needed) return needed;
  kda_forward(inputs, options, outputs, execution_on(inputs.q.device, workspace));
  return 0;
}

std::size_t backward(Arguments& args) {
  const auto [inputs, options] = Kda(args);
  const KdaOutputGradients from{args.tensor("o's gradient"), args.optional_tensor("final_state's gradient"),
                                args.buffer("saved")};
  const KdaGradients to{args.tensor("q's gradient"),    args.tensor("k's gradient"),
                        args.tensor("v's gradient"),    args.tensor("g's gradient"),
                        args.tensor("beta's gradient"), args.optional_tensor("initial_state's gradient"),
                        args.gate_gradients()};
  const Buffer workspace = args.buffer("workspace");

  const std::size_t needed = kda_backward_workspace_bytes(inputs, options, from.saved.bytes > 0);
  if (workspace.bytes < needed) return needed;
  kda_backward(inputs, options, from, to, execution_on(inputs.q.device, workspace));
  return 0;
}

}  // namespace

HW_EXPORT(kda_saved_bytes, "kda", saved_bytes)
HW_EXPORT(kda_forward, "kda", forward)
HW_EXPORT(kda_backward, "kda", backward)

}  // namespace headwater::ffi

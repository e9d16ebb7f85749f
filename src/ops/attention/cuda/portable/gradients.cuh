// The gradients of a thread block's own tokens, summed over the tokens that they meet:
//
//   owning queries:  s   = q k^T    dp   = d_o v^T    dq += ds k
//   owning keys:     s^T = k q^T    dp^T = v d_o^T    dk += ds^T q    dv += p^T d_o
//
// with p and ds as in score_gradients.cuh. So either side has a pair of tensors, (q, d_o) or (k, v), and the
// two kernels differ only in which pair stays in shared memory and which streams past it. Nothing is summed
// across thread blocks, at the price of computing s and dp twice.
//
// Shared memory's bandwidth is the limit, so where the registers allow, a warp keeps the sums of 32 rows.
#pragma once

#include "cuda/launch.h"
#include "cuda/named_barrier.cuh"
#include "ops/attention/cuda/portable/gradient_shape.cuh"
#include "ops/attention/cuda/portable/rows.cuh"
#include "ops/attention/cuda/portable/statistics.cuh"
#include "ops/attention/cuda/score_gradients.cuh"

namespace headwater::attention::cuda::portable {

struct GradientParams {
  Problem problem;
  Schedule schedule;
  Scoring scoring;
  TokenView rows[2], columns[2];  // the two pairs
  TokenView gradients[2];         // dq alone, or dk and dv
  StatisticsTable statistics;
  bool whole_columns = false;  // both tensors have aligned rows, as wide as the kernel's
};

template <Owns kSide, typename T, int kWidth>
class Differentiate {
 public:
  using Shape = GradientShape<kSide, T, kWidth>;
  static constexpr bool kOwnsKeys = Shape::kOwnsKeys;
  static constexpr int kWarps = Shape::kWarps, kStages = Shape::kStages, kParts = Shape::kParts;
  static constexpr int kStrips = Shape::kStrips, kCount = Shape::kCount;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = kStrips * kFragmentSize;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kColumns = kCount * kFragmentSize;

  using Element = typename Operands<T>::Element;

  struct Stage {
    Matrix<T, kColumns, kWidth> pair[2];
    Statistics statistics[kCount];  // if the columns are queries
  };

  struct Inputs {
    Matrix<T, kRows, kWidth> pair[2];
    Stage stages[kStages];
    uint4 traded[Shape::kTrades ? kCount * kThreads : 1];
  };

  struct Shared {
    union {
      Inputs inputs;
      Outlet<kWidth> outlets[kWarps];
    };
    Job<kSide, kWarps, kWarpRows> job;
    const Element* origins[2];  // of the sequence's columns
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  HW_DEVICE Differentiate(const GradientParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        statistics_(params.statistics.of_sequence(params.problem, shared.job.sequence)) {}

  HW_DEVICE void sum_over_columns() {
    const auto& job = shared_.job;
    Stage* const stages = shared_.inputs.stages;
    Step step{job.column_heads.begin, job.columns.begin};
    fetch_rows();
    if (threadIdx.x < 2) {
      const Span& span = job.column_span();
      shared_.origins[threadIdx.x] =
          params_.columns[threadIdx.x].view.template at<Element>(span.batch, span.begin, 0);
    }
    __syncthreads();
    fetch_columns(stages[0], step);
    for (int stage = 0; step.head < job.column_heads.end; stage ^= kStages - 1) {
      wait_for_copies();
      __syncthreads();  // this stage is here, and the other is used up
      const bool last_of_head = step.column + kColumns >= job.columns.end;
      const Step next =
          last_of_head ? Step{step.head + 1, job.columns.begin} : Step{step.head, step.column + kColumns};
      if constexpr (kStages == 2) fetch_columns(stages[stage ^ 1], next);
      if (job.meets_any(warp_, step.columns()) || job.meets_any(partner(), step.columns()))
        add_block(stages[stage], step);
      if constexpr (kStages == 1) {
        __syncthreads();  // the only stage is used up
        fetch_columns(stages[0], next);
      }
      step = next;
    }
    __syncthreads();  // the outlets take the inputs' place
  }

  HW_DEVICE void write_results() const {
    const auto& job = shared_.job;
#pragma unroll
    for (int sum = 0; sum < Shape::kSums; ++sum) {
      const TokenView& gradient = params_.gradients[is_dv(sum)];
      const float factor = is_dv(sum) ? params_.problem.dropout.gain : params_.scoring.scale;
#pragma unroll
      for (int s = 0; s < Shape::kSumStrips; ++s) {
        const int strip = s < kStrips ? first_row(s) : partner() * kWarpRows;
        shared_.outlets[warp_].write(sums_[sum][s], {{factor, factor}}, gradient, job.row_count - strip,
                                     [&](int row) { return job.offset(gradient.view, strip + row); });
      }
    }
  }

 private:
  using Scores = Fragment[kCount];

  // One block of columns.
  struct Step {
    int head, column;
    HW_DEVICE Interval columns() const { return {column, column + kColumns}; }
  };

  HW_DEVICE int first_row(int strip = 0) const { return warp_ * kWarpRows + strip * kFragmentSize; }
  HW_DEVICE int partner() const { return Shape::kTrades ? warp_ ^ 1 : warp_; }

  HW_DEVICE bool is_dv(int sum) const {
    if (Shape::kTrades) return warp_ % 2 == 1;
    return (kParts == 2 ? shared_.job.part : sum) == 1;
  }

  HW_DEVICE void fetch_rows() {
    const auto& job = shared_.job;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      gather_rows<kThreads>(shared_.inputs.pair[i], params_.rows[i], job.row_count,
                            [&](int row) { return job.offset(params_.rows[i].view, row); });
    }
    if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int row = first_row(i / 2) + Fragment::row(i % 2 * 2);
        if (row >= job.row_count) continue;
        Statistics& own = statistics_[params_.statistics.offset(job.head(row), job.token(row))];
        lse_[i / 2].x[i % 2] = own.lse.at(job.token(row) % Statistics::kQueries);
        delta_[i / 2].x[i % 2] = own.delta.at(job.token(row) % Statistics::kQueries);
      }
    }
  }

  // Does nothing past the last step.
  HW_DEVICE void fetch_columns(Stage& stage, const Step& step) const {
    const auto& job = shared_.job;
    if (step.head == job.column_heads.end) return;
    const Interval tokens{step.column, job.columns.end};
    if (params_.whole_columns && tokens.size() >= kColumns) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const View& view = params_.columns[i].view;
        const std::int64_t offset =
            view.offset(0, static_cast<unsigned>(step.column), static_cast<unsigned>(step.head));
        fetch_whole<kThreads>(stage.pair[i], shared_.origins[i] + offset, view.stride[1]);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 2; ++i)
        fetch_tokens<kThreads>(stage.pair[i], params_.columns[i], job.column_span(), tokens, step.head);
    }
    if constexpr (kOwnsKeys) {
      constexpr unsigned kPieces = sizeof(Statistics) / sizeof(uint4);
      const unsigned piece = thread_id();
      if (piece >= kCount * kPieces) return;
      const Statistics* first = statistics_ + params_.statistics.offset(step.head, step.column);
      copy_async(reinterpret_cast<uint4*>(stage.statistics) + piece,
                 reinterpret_cast<const uint4*>(first) + piece,
                 static_cast<int>(piece / kPieces) * Statistics::kQueries < tokens.size());
    }
  }

  HW_DEVICE void add_block(const Stage& stage, const Step& step) {
    const auto& rows = shared_.inputs.pair;
    const int key_dim = params_.problem.key_dim, value_dim = params_.problem.value_dim;
    // nvcc 13.0 would leave an array of Scores uninitialised.
    Fragment p[kStrips][kCount], ds[kStrips][kCount];
    add_dot_products<kOwnsKeys>(p, rows[0], first_row(), stage.pair[0], key_dim);
    if (kParts == 1 || !is_dv(0))
      add_dot_products<kOwnsKeys>(ds, rows[1], first_row(), stage.pair[1], value_dim);
    if (is_plain(stage, step)) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) through_plain_softmax(p[s], ds[s], stage, s);
    } else {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) through_softmax(p[s], ds[s], stage, step, s);
    }
#pragma unroll
    for (int sum = 0; sum < Shape::kSums; ++sum) {
      const bool dv = is_dv(sum);
      typename Operands<T>::A weights[Shape::kSumStrips][kCount];
      if constexpr (Shape::kTrades) {
        trade(p[0], ds[0], weights[0], weights[1]);
      } else {
#pragma unroll
        for (int f = 0; f < kStrips * kCount; ++f) {
          const int s = f / kCount, n = f % kCount;
          weights[s][n] = Operands<T>::round(generate([&](int i) { return dv ? p[s][n][i] : ds[s][n][i]; }));
        }
      }
      add_weighted_rows(sums_[sum], weights, stage.pair[dv], dv ? value_dim : key_dim);
    }
  }

  // Keeps the weights of the warp's own gradient, and gives the others to its partner.
  HW_DEVICE void trade(const Scores& p, const Scores& ds, Left (&kept)[kCount],
                       Left (&received)[kCount]) const {
    uint4* const traded = shared_.inputs.traded;
    const unsigned thread = thread_id();
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Left of_dv = narrow<T>(p[n]), of_dk = narrow<T>(ds[n]);
      Left given;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        kept[n].x[i] = is_dv(0) ? of_dv.x[i] : of_dk.x[i];
        given.x[i] = is_dv(0) ? of_dk.x[i] : of_dv.x[i];
      }
      traded[n * kThreads + thread] = {given.x[0], given.x[1], given.x[2], given.x[3]};
    }
    // Both have given. The next step's barrier keeps them from giving again too soon.
    sync_at<2 * kWarpSize>(1 + warp_ / 2);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const uint4 bits = traded[n * kThreads + (thread ^ kWarpSize)];
      received[n] = Left{{{bits.x, bits.y, bits.z, bits.w}}};
    }
  }

  // Of the queries of the strip's fragment n.
  HW_DEVICE auto lse(const Stage& stage, int strip, int n) const {
    if constexpr (kOwnsKeys) {
      return stage.statistics[n].lse.load();
    } else {
      return lse_[strip];
    }
  }

  HW_DEVICE auto delta(const Stage& stage, int strip, int n) const {
    if constexpr (kOwnsKeys) {
      return stage.statistics[n].delta.load();
    } else {
      return delta_[strip];
    }
  }

  HW_DEVICE bool is_plain(const Stage& stage, const Step& step) const {
    if (!params_.scoring.plain || params_.problem.dropout || !shared_.job.meets_all(warp_, step.columns()))
      return false;
    float largest = 0.0F;
#pragma unroll
    for (int f = 0; f < kStrips * kCount; ++f) {
      const auto values = lse(stage, f / kCount, f % kCount);
#pragma unroll
      for (const float value : values.x) largest = fmaxf(largest, fabsf(value));
    }
    return __all_sync(kAllLanes, largest <= kNearLse);
  }

  HW_DEVICE void through_plain_softmax(Scores& p, Scores& ds, const Stage& stage, int strip) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      auto log2_lse = lse(stage, strip, n);
#pragma unroll
      for (float& value : log2_lse.x) value *= kLog2E;
      differentiate_plainly(p[n], ds[n], params_.scoring.scale * kLog2E, log2_lse, delta(stage, strip, n));
    }
  }

  HW_DEVICE void through_softmax(Scores& p, Scores& ds, const Stage& stage, const Step& step,
                                 int strip) const {
    const auto& job = shared_.job;
    const Problem& problem = params_.problem;
    const int head = kOwnsKeys ? step.head : job.first_head;
    const int token = job.token(first_row(strip));
    ScoreSite site{.band = job.band(first_row(strip)), .masked = !job.meets_all(warp_, step.columns())};
    if constexpr (kOwnsKeys) {
      site.slopes.x[0] = site.slopes.x[1] = load_slope(problem, job.sequence, head);
    } else {
      site.slopes = job.slopes(first_row(strip));
    }
    DropoutBits bits;
    if (problem.dropout) bits = DropoutBits(problem.dropout, job.sequence * problem.heads + head);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      site.column = step.column + n * kFragmentSize;
      if (problem.dropout) {
        site.random = kOwnsKeys ? transpose(draw_fragment(bits, site.column, token))
                                : draw_fragment(bits, token, site.column);
      }
      differentiate<kIsFp32<T>>(p[n], ds[n], params_.scoring, problem.dropout, site, lse(stage, strip, n),
                                delta(stage, strip, n));
    }
  }

  const GradientParams& params_;
  Shared& shared_;
  Statistics* const statistics_;  // the sequence's
  const int warp_ = warp_id();
  PerRow lse_[kStrips], delta_[kStrips];  // if the rows are queries
  Fragment sums_[Shape::kSums][Shape::kSumStrips][kWidth / kFragmentSize];
};

}  // namespace headwater::attention::cuda::portable

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "ops/attention/cuda/decode/schedule.h"

namespace headwater::attention::cuda::decode {
namespace {

constexpr int kStepKeys = 16;
constexpr int kWarps = 132 * 8;
constexpr int kCapacity = 1 << 20;

// Packed queries over a cache, with 32:8 heads.
class Batch {
 public:
  Batch(const std::vector<int>& queries, std::vector<int> keys, Mask mask = {}, int splits = 0)
      : offsets_(queries.size() + 1), keys_(std::move(keys)) {
    std::partial_sum(queries.begin(), queries.end(), offsets_.begin() + 1);
    const auto count = static_cast<std::int64_t>(keys_.size());
    problem = {
        .heads = 32,
        .key_heads = 8,
        .queries = {{1, offsets_.back(), count, {offsets_.data(), DType::kInt32, {1}}}},
        .keys = {{count, 0, count}},
        .cache = {.lengths = {keys_.data(), DType::kInt32, {1}}, .row_count = count, .capacity = kCapacity},
        .mask = mask,
        .splits = splits};
    schedule = Schedule::choose(problem, kStepKeys, kWarps);
  }

  // The tasks of each team, and of a spare one.
  std::vector<std::vector<Task>> tasks() const {
    std::vector<std::int64_t> origins = {0};
    for (std::int64_t n = 0; n < problem.sequence_count(); ++n)
      origins.push_back(origins.back() + schedule.load(problem.extent(n)).length());
    const std::int64_t stretch = schedule.stretch(origins.back());

    std::vector<std::vector<Task>> teams(schedule.teams + 1);
    for (int team = 0; team <= schedule.teams; ++team) {
      const auto origin = std::upper_bound(origins.begin(), origins.end(), team * stretch) - 1;
      Walk walk{stretch, team * stretch, (team + 1) * stretch, origin - origins.begin(), *origin};
      for (Task task; walk.advance(problem, schedule, task);) teams[team].push_back(task);
    }
    return teams;
  }

  // The parts that each query is in, by its sequence and its number.
  std::map<std::pair<std::int64_t, int>, std::vector<Task>> parts() const {
    std::map<std::pair<std::int64_t, int>, std::vector<Task>> parts;
    for (const auto& team : tasks()) {
      for (const Task& task : team) {
        for (int i = task.queries.begin; i < task.queries.end; ++i) parts[{task.sequence, i}].push_back(task);
      }
    }
    return parts;
  }

  int most_keys_of_a_team() const {
    int most = 0;
    for (const auto& team : tasks()) {
      int keys = 0;
      for (const Task& task : team) keys += task.keys.size();
      most = std::max(most, keys);
    }
    return most;
  }

  Problem problem;
  Schedule schedule;

 private:
  std::vector<int> offsets_;
  std::vector<int> keys_;
};

void expect_every_visible_key_once(const std::vector<Task>& parts) {
  const Interval seen = parts[0].extent.keys_seen_by(parts[0].queries);
  int next = seen.begin;
  for (int part = 0; std::cmp_less(part, parts.size()); ++part) {
    ASSERT_EQ(parts[part].part, part);
    ASSERT_EQ(parts[part].parts, parts.size());
    ASSERT_EQ(parts[part].first_slot, parts[0].first_slot);
    if (parts[part].keys.size() == 0) continue;
    ASSERT_EQ(parts[part].keys.begin, next);
    next = parts[part].keys.end;
    // The mask hides only what lies past the visible keys.
    ASSERT_TRUE(next == seen.end || parts[part].keys.size() % kStepKeys == 0);
  }
  ASSERT_EQ(next - seen.begin, seen.size());
}

void expect_a_partition(const Batch& batch) {
  const auto queries = batch.parts();
  ASSERT_EQ(queries.size(), batch.problem.queries.sequences.tokens);
  std::set<std::int64_t> slots;
  for (const auto& [query, parts] : queries) {
    expect_every_visible_key_once(parts);
    if (batch.problem.splits > 0) {
      ASSERT_LE(parts.size(), batch.problem.splits);
    }
    if (parts.size() == 1) continue;
    for (const Task& task : parts) {
      const std::int64_t slot =
          task.first_slot + (query.second - task.queries.begin) * batch.schedule.query_slots + task.part;
      ASSERT_LT(slot, batch.schedule.slots);
      ASSERT_TRUE(slots.insert(slot).second);
    }
  }
}

TEST(DecodeSchedule, GivesEachQueryItsKeysOnceAndEachPartItsOwnSlot) {
  std::mt19937 random(0);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto side = [&] { return below(2) == 0 ? kMaxTokens : below(1 << below(12)); };
  for (int round = 0; round < 500; ++round) {
    std::vector<int> queries(1 + below(1 << below(8)));
    std::vector<int> keys(queries.size());
    for (int& count : queries) count = below(2 << below(5));
    for (int& count : keys) count = below(1 << below(17));
    queries[below(static_cast<int>(queries.size()))] += 1;
    const Mask mask{side(), side()};
    const int splits = below(2) == 0 ? 0 : 1 + below(1 << below(9));
    ASSERT_NO_FATAL_FAILURE(expect_a_partition(Batch(queries, keys, mask, splits))) << "round " << round;
  }
}

TEST(DecodeSchedule, TakesMoreSequencesThanAGridAxisHolds) {
  expect_a_partition(Batch(std::vector(65537, 1), std::vector(65537, 70)));
}

TEST(DecodeSchedule, SharesARaggedBatchEvenly) {
  std::vector<int> keys(64, 500);
  keys[20] = 100000;
  const Batch batch(std::vector(64, 1), keys);
  EXPECT_EQ(batch.schedule.teams, 132);
  EXPECT_LT(batch.most_keys_of_a_team(), 1.05 * (100000 + 63 * 500) / 132);
}

TEST(DecodeSchedule, SharesOnlyWhatAWindowSees) {
  const Batch batch({1, 1}, {1000000, 33000}, {33000, 0});
  EXPECT_LT(batch.most_keys_of_a_team(), 1.05 * 66000 / 132);
}

TEST(DecodeSchedule, CutsASequenceAlikeInAnyBatchIfTheSplitsAreFixed) {
  const auto cuts = [](const Batch& batch, std::int64_t sequence) {
    const auto parts = batch.parts();
    std::vector<int> ends;
    for (const Task& task : parts.at({sequence, 0})) ends.push_back(task.keys.end);
    return ends;
  };
  const std::vector<int> alone = cuts(Batch({1}, {5000}, {}, 7), 0);
  EXPECT_EQ(alone.size(), 7);
  EXPECT_EQ(cuts(Batch({3, 1, 2}, {90000, 5000, 17}, {}, 7), 1), alone);
}

}  // namespace
}  // namespace headwater::attention::cuda::decode

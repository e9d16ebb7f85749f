// How the decode kernel divides its work by lengths that only the device knows.
//
// A tile is as many of a sequence's queries as fit 16 rows with a group's heads, and it passes over its keys
// in steps. All the steps of all the tiles are laid on one line, which is cut into equal stretches, one for
// each team. A team has a warp for each key head, so that neighbouring heads are read together.
//
// A tile is attended to in parts, each by the team on whose stretch it begins. By default the parts end where
// the stretches do. With a fixed number of splits they depend on the tile alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/attention/params.h"

namespace headwater::attention::cuda::decode {

inline constexpr int kTileRows = 16;
inline constexpr int kSetupSteps = 2;  // what it costs to begin a tile; they precede its steps on the line
inline constexpr int kLeastSteps = 4;  // that are worth a part or a stretch

// What one sequence puts on the line.
struct Load {
  int tiles = 0;
  int steps = 0;  // of each tile; at least 1, so that a tile without keys is still written

  HW_HOST_DEVICE int tile_length() const { return kSetupSteps + steps; }
  HW_HOST_DEVICE std::int64_t tiles_length() const { return std::int64_t{tiles} * tile_length(); }
  // Passing over a sequence without queries takes time too.
  HW_HOST_DEVICE std::int64_t length() const { return std::max<std::int64_t>(tiles_length(), 1); }
};

struct Schedule {
  int step_keys = 0;
  int tile_queries = 0;
  int teams = 1;
  int splits = 0;          // the most parts of a tile; 0 cuts at the ends of the stretches
  int query_slots = 0;     // the slots set aside for the parts of one query
  std::int64_t slots = 0;  // in all, each for one part of one query; 0 if no tile is ever cut

  // For a problem with queries, on a GPU that holds this many warps at once.
  static Schedule choose(const Problem& problem, int step_keys, int warps) {
    const Sequences& queries = problem.queries.sequences;
    Schedule s{.step_keys = step_keys};
    s.tile_queries = static_cast<int>(std::min<std::int64_t>(kTileRows / problem.group(), queries.tokens));

    const int most_steps = s.steps_for(static_cast<int>(problem.most_keys()), problem.mask);
    const std::int64_t longest_line = queries.block_capacity(s.tile_queries) * (kSetupSteps + most_steps);
    const std::int64_t useful_teams = ceil_div<std::int64_t>(longest_line, kLeastSteps);
    s.teams = std::max(static_cast<int>(std::min<std::int64_t>(warps / problem.key_heads, useful_teams)), 1);

    const int most_parts =
        std::min(problem.splits > 0 ? problem.splits : s.teams, ceil_div(most_steps, kLeastSteps));
    s.splits = problem.splits > 0 || most_parts == 1 ? most_parts : 0;
    if (most_parts == 1) return s;
    s.query_slots = s.splits > 0 ? s.splits : 2 * s.teams;
    s.slots = s.query_slots * (s.splits > 0 ? queries.batch * queries.tokens : s.tile_queries);
    return s;
  }

  HW_HOST_DEVICE Load load(const Extent& extent) const {
    return {ceil_div(extent.query_count(), tile_queries),
            steps_for(extent.keys_seen_by({0, extent.query_count()}).size(), extent.mask)};
  }

  HW_HOST_DEVICE std::int64_t stretch(std::int64_t line) const {
    return std::max<std::int64_t>(ceil_div<std::int64_t>(line, teams), kLeastSteps);
  }

 private:
  // Enough for any tile of a sequence that sees this many keys.
  HW_HOST_DEVICE int steps_for(int keys, const Mask& mask) const {
    return std::max(ceil_div(std::min(keys, mask.left + mask.right + kTileRows), step_keys), 1);
  }
};

// One part of one tile.
struct Task {
  std::int64_t sequence = 0;
  Extent extent;
  Interval queries;
  Interval keys;  // may be empty
  int part = 0;
  int parts = 0;
  std::int64_t first_slot = 0;  // of part 0 of the first query; the other parts follow it
};

// A team's way along its stretch.
struct Walk {
  std::int64_t stretch = 0;
  std::int64_t position = 0;  // parts that begin before this are not the team's, or are done
  std::int64_t end = 0;
  std::int64_t sequence = 0;  // any that begins no later than the position
  std::int64_t origin = 0;    // where it begins

  // Finds the next task, if there is one.
  HW_HOST_DEVICE bool advance(const Problem& problem, const Schedule& schedule, Task& task) {
    while (position < end && sequence < problem.sequence_count()) {
      task.extent = problem.extent(sequence);
      const Load load = schedule.load(task.extent);
      if (position - origin >= load.tiles_length()) {
        ++sequence;
        origin += load.length();
        position = std::max(position, origin);
      } else if (take_part(problem, schedule, load, task)) {
        return true;
      }
    }
    return false;
  }

 private:
  // Moves past the first part that begins at the position or later in its tile, and says if it is the team's.
  HW_HOST_DEVICE bool take_part(const Problem& problem, const Schedule& schedule, const Load& load,
                                Task& task) {
    const int tile = static_cast<int>((position - origin) / load.tile_length());
    const std::int64_t start = origin + std::int64_t{tile} * load.tile_length() + kSetupSteps;

    // Part 0 has `lead` steps and the others `size`, as far as the tile goes.
    const auto capped = [&](std::int64_t steps) {
      return static_cast<int>(std::min<std::int64_t>(steps, load.steps));
    };
    const bool fixed = schedule.splits > 0;
    const std::int64_t first_team = start / stretch;
    const int size = fixed
                         ? ceil_div(load.steps, std::min(schedule.splits, ceil_div(load.steps, kLeastSteps)))
                         : capped(stretch);
    const int lead = fixed ? size : capped((first_team + 1) * stretch - start);
    const auto first_step = [&](int part) { return part == 0 ? 0 : capped(lead + (part - 1) * size); };
    const auto parts_before = [&](int step) { return step <= 0 ? 0 : 1 + ceil_div(step - lead, size); };

    task.part = parts_before(static_cast<int>(position - start));
    task.parts = parts_before(load.steps);
    const Interval steps{first_step(task.part), first_step(task.part + 1)};
    position = start + steps.end;
    if (task.part == task.parts || start + steps.begin >= end) return false;

    const Span& tokens = task.extent.queries;
    const int query = tile * schedule.tile_queries;
    task.sequence = sequence;
    task.queries = {query, std::min(query + schedule.tile_queries, task.extent.query_count())};
    const Interval seen = task.extent.keys_seen_by(task.queries);
    task.keys = {seen.begin + steps.begin * schedule.step_keys,
                 std::min(seen.begin + steps.end * schedule.step_keys, seen.end)};
    // A tile that teams a to b share takes the slots from 2a to a + b, and the next one starts at 2b or
    // later.
    const std::int64_t token = tokens.batch * problem.queries.sequences.tokens + tokens.begin + query;
    task.first_slot = fixed ? token * schedule.query_slots : 2 * first_team;
    return true;
  }
};

}  // namespace headwater::attention::cuda::decode

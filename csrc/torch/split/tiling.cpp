#include "torch/split/tiling.h"

#include <ATen/Parallel.h>

namespace memkit::split {
namespace {

// As many bytes could be copied in the time that it takes to begin a run, and a tile.
constexpr double kCostOfRun = 4 << 10, kCostOfTile = 256 << 10;
// With shorter runs on average, an operator is quicker whole. One that reads often has time to spare for them.
constexpr double kShortestRun = 1024, kShortestRunIfReadOften = 128;
// No more than this many times as many tiles are tried as the bytes alone would ask for.
constexpr int64_t kMostSurplusTiles = 64;
// Rounding to a narrow type shows another order of summing in few results, unless the terms cancel.
constexpr int64_t kLeastBytesThatShowOrder = 2 << 20;

using Intervals = std::vector<Interval>;

Interval interval_at(const Borders& borders, size_t index) {
  return {borders[index], borders[index + 1] - borders[index]};
}

Interval largest_interval(const Borders& borders) {
  // One in the middle has a halo on both sides.
  Interval largest = interval_at(borders, (borders.size() - 1) / 2);
  for (size_t index : {size_t(0), borders.size() - 2})
    if (interval_at(borders, index).count > largest.count) largest = interval_at(borders, index);
  return largest;
}

Tile largest_tile(const Tiling& tiling) {
  Intervals intervals;
  for (const auto& borders : tiling.borders) intervals.push_back(largest_interval(borders));
  return tiling.split.tile(intervals);
}

int64_t result_bytes_of(const Split& split, const Tile& tile) {
  double bytes = split.result_bytes;
  for (size_t axis = 0; axis < split.axes.size(); ++axis)
    bytes *= double(tile.intervals[axis].count) / split.axes[axis].length;
  return bytes;
}

// A tile of an operand is kept for as long as the next tiles have the same part of it.
int64_t fetches_of(const Tiling& tiling, const Tile& tile, size_t operand) {
  int64_t fetches = 1, tiles = 1;
  const auto& axes = tiling.split.axes;
  const bool is_whole = tile.operands[operand].box == all_of(tiling.split.operands[operand].geometry);
  for (size_t axis = 0; axis < axes.size() && !is_whole; ++axis) {
    tiles *= tiling.borders[axis].size() - 1;
    if (axes[axis].reach || std::ranges::count(axes[axis].operands, operand, &Cut::tensor)) fetches = tiles;
  }
  return fetches;
}

// An operand's next tile arrives while this one is in use.
int64_t held_bytes_of(const Tiling& tiling, const Tile& tile, size_t operand) {
  return (1 + (fetches_of(tiling, tile, operand) > 1)) * tile.operands[operand].nbytes();
}

// A result is copied to where it leaves from.
int64_t bytes_at_once(const Tiling& tiling, const Tile& tile) {
  const int64_t factor = tiling.split.workspace_factor;
  int64_t bytes = (2 + factor) * result_bytes_of(tiling.split, tile);
  for (size_t i = 0; i < tile.operands.size(); ++i)
    bytes += held_bytes_of(tiling, tile, i) + factor * tile.operands[i].nbytes();
  return bytes;
}

std::optional<double> cost_of(const Tiling& tiling, const Tile& tile) {
  const auto& split = tiling.split;
  double bytes = split.result_bytes, runs = 0;
  for (size_t i = 0; i < tile.operands.size(); ++i) {
    const double copies = fetches_of(tiling, tile, i) * (split.operands[i].reads + split.operands[i].writes);
    bytes += copies * tile.operands[i].nbytes(), runs += copies * (tile.operands[i].runs.count() - 1);
  }
  if (runs * (split.reads_each_element == Split::kOften ? kShortestRunIfReadOften : kShortestRun) > bytes)
    return std::nullopt;
  // A kernel that copies its operands does so for each tile, also where a tile is kept for the next.
  for (const auto& part : tile.operands) bytes += double(split.workspace_factor) * tiling.count() * part.nbytes();
  // Results mostly have their outer dimensions first, so where the operands do not care, an earlier axis is better.
  double lateness = 0;
  for (size_t axis = 0; axis < split.axes.size(); ++axis) lateness += axis * (tiling.borders[axis].size() - 2);
  return bytes + runs * kCostOfRun + tiling.count() * kCostOfTile + lateness;
}

// All tiles have the sizes of one at a corner.
bool is_allowed(const Tiling& tiling) {
  const auto& split = tiling.split;
  const bool must_be_large = split.hides_order();
  if (tiling.is_the_whole() || (!split.allows && !must_be_large)) return true;
  for (size_t corner = 0; corner < size_t(1) << split.axes.size(); ++corner) {
    Intervals intervals;
    for (const auto& borders : tiling.borders)
      intervals.push_back(interval_at(borders, corner >> intervals.size() & 1 ? borders.size() - 2 : 0));
    const Tile tile = split.tile(intervals);
    if ((split.allows && !split.allows(split, tile)) ||
        (must_be_large && result_bytes_of(split, tile) < kLeastBytesThatShowOrder))
      return false;
  }
  return true;
}

Borders in_about(const Axis& axis, int64_t count) {
  if (count == 1) return {0, axis.length};
  const int64_t wanted = at::divup(at::divup(axis.length, count), axis.multiple) * axis.multiple;
  return axis.borders ? axis.borders(wanted) : Blocks(axis.length, wanted, axis.multiple).borders();
}

class Search {
 public:
  Search(Split split, int64_t room) : tiling_{std::move(split), {}}, room_(room) {
    for (const auto& axis : tiling_.split.axes) tiling_.borders.push_back(in_about(axis, 1));
    most_tiles_ = kMostSurplusTiles * at::divup(tiling_.nbytes(), room);
  }

  std::optional<Tiling> best() && {
    try_from(0, 1);
    if (!best_) return std::nullopt;
    return Tiling{std::move(tiling_.split), std::move(*best_)};
  }

 private:
  // Returns whether it has found tiles for which the axes from this one on stay whole.
  bool try_from(size_t index, int64_t tiles) {
    if (index == tiling_.borders.size()) return consider();
    const Axis& axis = tiling_.split.axes[index];
    const int64_t most = std::min(at::divup(axis.length, axis.multiple), most_tiles_ / tiles);
    int64_t count = 1;
    bool is_enough = false;
    for (;; count = std::min(count + at::divup(count, 3), most)) {
      tiling_.borders[index] = in_about(axis, count);
      if ((is_enough = try_from(index + 1, tiles * count)) || count >= most) break;
    }
    tiling_.borders[index] = in_about(axis, 1);
    return is_enough && count == 1;
  }

  bool consider() {
    const Tile tile = largest_tile(tiling_);
    if (bytes_at_once(tiling_, tile) > room_) return false;
    const auto cost = cost_of(tiling_, tile);
    if (!cost || *cost >= least_cost_) return true;
    if (!is_allowed(tiling_)) return false;
    least_cost_ = *cost, best_ = tiling_.borders;
    return true;
  }

  Tiling tiling_;
  const int64_t room_;
  int64_t most_tiles_;
  double least_cost_ = INFINITY;
  std::optional<std::vector<Borders>> best_;
};

}  // namespace

Borders Blocks::borders() const {
  Borders all;
  for (size_t index = 0; index < count_; ++index) all.push_back(first(index));
  all.push_back(length_);
  return all;
}

Tiling Tiling::along(Split split, size_t axis, const Blocks& blocks) {
  Tiling tiling{std::move(split), {}};
  for (const auto& each : tiling.split.axes) tiling.borders.push_back(in_about(each, 1));
  tiling.borders[axis] = blocks.borders();
  return tiling;
}

Tiling Tiling::in_order(Split split, int64_t count) {
  Tiling tiling{std::move(split), {}};
  tiling.borders.resize(tiling.split.axes.size());
  for (size_t index = tiling.borders.size(); index-- > 0;) {
    const Axis& axis = tiling.split.axes[index];
    tiling.borders[index] = axis.borders ? axis.borders(count) : Blocks(axis.length, count, 1).borders();
    count /= axis.length;
  }
  return tiling;
}

std::optional<Tiling> Tiling::within(Split split, int64_t room) { return Search(std::move(split), room).best(); }

size_t Tiling::count() const {
  size_t product = 1;
  for (const auto& each : borders) product *= each.size() - 1;
  return product;
}

Tile Tiling::tile(size_t index) const {
  Intervals intervals(borders.size());
  for (size_t axis = borders.size(); axis-- > 0; index /= borders[axis].size() - 1)
    intervals[axis] = interval_at(borders[axis], index % (borders[axis].size() - 1));
  return split.tile(intervals);
}

bool Tiling::is_the_whole() const {
  return count() == 1 && split.only_results.empty() && !split.merges_dims &&
         std::ranges::all_of(tile(0).operands, [](const Part& part) { return part.runs.is_one(); });
}

int64_t Tiling::operand_bytes(size_t operand) const { return held_bytes_of(*this, largest_tile(*this), operand); }
int64_t Tiling::nbytes() const { return bytes_at_once(*this, largest_tile(*this)); }

}  // namespace memkit::split

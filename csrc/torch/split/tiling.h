// The tiles into which a split is cut.
#pragma once

#include "torch/split/split.h"

namespace memkit::split {

// A length in blocks of about `wanted`. They start at aligned addresses, and the last is at least half as large.
class Blocks {
 public:
  Blocks(int64_t length, int64_t wanted, int64_t multiple = 32)
      : length_(length),
        size_(std::max<int64_t>(wanted / multiple, 1) * multiple),
        count_(std::max<int64_t>((length + size_ / 2) / size_, 1)) {}

  size_t count() const { return count_; }
  int64_t first(size_t index) const { return index * size_; }
  int64_t size(size_t index) const { return index + 1 < count_ ? size_ : length_ - first(index); }
  int64_t largest() const { return std::max(size(0), size(count_ - 1)); }
  Borders borders() const;

 private:
  int64_t length_, size_;
  size_t count_;
};

struct Tiling {
  // Along one axis.
  static Tiling along(Split split, size_t axis, const Blocks& blocks);
  // In the order of the axes' indices, about `count` of them at a time.
  static Tiling in_order(Split split, int64_t count);
  // The tiles that fit `room` and move the fewest bytes, if any are exact and worth their copies.
  static std::optional<Tiling> within(Split split, int64_t room);

  size_t count() const;
  Tile tile(size_t index) const;
  // Whether the one tile is the very call that the whole is.
  bool is_the_whole() const;
  // What the tile loop holds of an operand at once.
  int64_t operand_bytes(size_t operand) const;
  // All that the tile loop and the kernel take at once, about.
  int64_t nbytes() const;

  Split split;
  std::vector<Borders> borders;  // For each axis.
};

}  // namespace memkit::split

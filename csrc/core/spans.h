// A set of addresses or of offsets in a file, kept as spans. Spans that touch are merged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>

namespace memkit {

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Span {
  uintptr_t begin, end;
};

struct Spans {
  // The span must not overlap the set.
  void add(Span span) {
    if (span.begin >= span.end) return;
    if (const auto next = ends.find(span.end); next != ends.end()) span.end = next->second;
    if (const auto next = ends.lower_bound(span.begin); next != ends.begin() && std::prev(next)->second == span.begin)
      span.begin = std::prev(next)->first;
    remove(span);
    insert(span);
  }

  // Whatever part of the span is in the set.
  void remove(Span span) {
    for (auto at = ends.lower_bound(span.end); at != ends.begin() && (--at)->second > span.begin;) {
      const auto [begin, end] = *at;
      by_size.erase({end - begin, begin});
      ends.erase(at);
      total -= end - begin;
      for (Span rest : {Span{begin, span.begin}, Span{span.end, end}})
        if (rest.begin < rest.end) insert(rest);
      at = ends.lower_bound(span.end);
    }
  }

  // The address must be in the set.
  Span around(uintptr_t address) const {
    const auto [begin, end] = *std::prev(ends.upper_bound(address));
    return {begin, end};
  }

  std::optional<Span> best_fit(size_t size) const {
    const auto found = by_size.lower_bound({size, 0});
    return found == by_size.end() ? std::nullopt : std::optional(Span{found->second, found->second + found->first});
  }

  std::map<uintptr_t, uintptr_t> ends;  // By where each span begins.
  std::set<std::pair<size_t, uintptr_t>> by_size;
  size_t total = 0;

 private:
  void insert(Span span) {
    ends[span.begin] = span.end;
    by_size.emplace(span.end - span.begin, span.begin);
    total += span.end - span.begin;
  }
};

}  // namespace memkit

// Sharing work among plain threads. Unlike OpenMP's, those also work inside a parallel region and in a forked child.
#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <vector>

namespace memkit {

// Calls `work(begin, end)` for equal shares of [first, last), each of `least` or more. This thread takes the last.
template <class Work>
void share_among_threads(int64_t first, int64_t last, int64_t least, int threads, const Work& work) {
  const int64_t parts = std::clamp<int64_t>((last - first) / least, 1, threads);
  auto border = [&](int64_t part) { return first + (last - first) * part / parts; };
  std::vector<std::future<void>> others;
  for (int64_t part = 0; part < parts - 1; ++part)
    others.push_back(std::async(std::launch::async, [&, part] { work(border(part), border(part + 1)); }));
  work(border(parts - 1), last);
  for (auto& other : others) other.get();
}

}  // namespace memkit

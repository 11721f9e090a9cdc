#pragma once

#include <cstdio>
#include <iterator>
#include <string>

namespace memkit {

// For messages, such as "1.5 GiB".
inline std::string readable_size(size_t bytes) {
  const char* units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
  double amount = bytes;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < std::size(units); ++unit) amount /= 1024;
  char text[64];
  std::snprintf(text, sizeof text, "%.4g %s", amount, units[unit]);
  return text;
}

}  // namespace memkit

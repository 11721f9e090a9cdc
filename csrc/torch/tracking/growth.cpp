#include "torch/tracking/growth.h"

#include <utility>

namespace memkit::meter {

void Growth::add(Origin origin, int64_t nbytes) {
  auto& account = accounts_[origin];
  ++account.blocks;
  account.bytes += nbytes;
  if (!concatenates(origin.site)) traffic_ += nbytes;
}

void Growth::remove(Origin origin, int64_t nbytes) {
  auto& account = accounts_[origin];
  --account.blocks;
  account.bytes -= nbytes;
}

void Growth::tick(Clock clock, double seconds) {
  const auto step = ++steps_[clock];
  const auto traffic = traffic_ - std::exchange(traffic_at_tick_[clock], traffic_);
  std::fill(steps_.begin() + clock + 1, steps_.end(), 0);
  for (auto& [origin, account] : accounts_) {
    std::fill(account.trends.begin() + clock + 1, account.trends.end(), Trend{});
    auto& trend = account.trends[clock];
    trend.latest = concatenates(origin.site) ? account.bytes : account.blocks;
    if (trend.latest <= trend.highest) continue;
    trend.highest = trend.latest;
    ++trend.rises;
    trend.lone_rises += trend.rises > 2 && traffic <= trend.last.traffic;
    trend.last = {step, account.blocks, account.bytes, seconds, traffic};
    if (trend.rises == 1) trend.first_step = step;
    if (trend.rises == 2) trend.second = trend.last;
  }
}

std::vector<Suspect> Growth::suspects() const {
  std::vector<Suspect> found;
  for (const auto& [origin, account] : accounts_) {
    for (const auto clock : {kOptimizerSteps, kBackwardPasses, kModuleCalls}) {
      const auto& trend = account.trends[clock];
      if (!is_leak(origin, clock, trend)) continue;
      found.push_back({origin, clock, trend.second, trend.last});
      break;
    }
  }
  return found;
}

bool Growth::is_leak(Origin origin, Clock clock, const Trend& trend) const {
  const auto gaps = trend.rises - 1, span = trend.last.step - trend.first_step;
  // Three rises in a row, or more if steps lie between them.
  if (gaps < (span == gaps ? 2 : 4) || trend.latest < trend.highest) return false;
  const bool is_overdue = (steps_[clock] - trend.last.step) * gaps >= span;
  if (is_overdue || trend.last.bytes <= trend.second.bytes) return false;
  if (trend.last.blocks > trend.second.blocks) return true;
  // A module that lengthens a tensor from call to call is a decoder with its cache.
  return 3 * trend.lone_rises >= trend.rises - 2 && !(clock == kModuleCalls && origin.owner);
}

}  // namespace memkit::meter

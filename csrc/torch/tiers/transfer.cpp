#include "torch/tiers/transfer.h"

#include <c10/core/thread_pool.h>

#include <future>

#include "core/forks.h"
#include "torch/locks.h"

namespace memkit::tiers {
namespace {

// One for each lane. A forked child starts its own.
struct Worker {
  std::atomic<c10::ThreadPool*> thread = nullptr;
  std::atomic<uint64_t> process = 0;

  bool is_running() const { return process == forks::process() && thread; }
} workers[2];

}  // namespace

struct Transfer::Task {
  // Drops the job, and with it the memory that it has read.
  void run() {
    try {
      queued = job();
    } catch (...) {
      error = std::current_exception();
    }
    done = true;
    job = nullptr;
  }

  void run_unless_begun() {
    if (has_begun.exchange(true)) return;
    run();
    finished.set_value();
  }

  Job job;
  const bool is_host_only;
  std::atomic<bool> has_begun = false;
  const uint64_t process = forks::process();
  Transfer queued{};
  std::exception_ptr error{};
  std::atomic<bool> done = false;
  std::promise<void> finished{};
  const std::shared_future<void> finishing = finished.get_future();
};

Transfer Transfer::end_of(c10::Stream stream) {
  Transfer transfer;
  if (!stream.device().is_cpu()) transfer.event_ = std::make_shared<Event>(stream);
  return transfer;
}

// Under `locks::residency`. The threads are never joined.
Transfer Transfer::in_background(Lane lane, Job job, bool is_host_only) {
  auto& worker = workers[lane];
  if (!worker.is_running()) worker.thread = new c10::ThreadPool(1), worker.process = forks::process();
  Transfer transfer;
  transfer.task_.reset(new Task{std::move(job), is_host_only});
  worker.thread.load()->run([task = transfer.task_] { task->run_unless_begun(); });
  return transfer;
}

void Transfer::wait_for_queued_jobs() {
  for (const auto& worker : workers) {
    if (!worker.is_running()) continue;
    const auto reached = std::make_shared<std::promise<void>>();
    const auto reaching = reached->get_future();
    worker.thread.load()->run([reached] { reached->set_value(); });
    without_gil([&] { reaching.wait(); });
  }
}

bool Transfer::has_host_finished() const { return !task_ || task_->done; }

void Transfer::wait_for_host() const {
  if (!task_) return;
  if (task_->process != forks::process()) {
    // The thread stayed with the parent. Every job can run twice.
    if (!task_->done) task_->run();
  } else if (task_->finishing.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    without_gil([&] {
      if (task_->is_host_only) task_->run_unless_begun();
      task_->finishing.wait();
    });
  }
}

const Event* Transfer::event() const {
  if (!task_) return event_.get();
  wait_for_host();
  if (task_->error) std::rethrow_exception(task_->error);
  return task_->queued.event();
}

void Transfer::order_before(c10::Stream stream) const {
  if (stream.device().is_cpu()) return wait();
  if (const auto* queued = event()) queued->block(stream);
}

void Transfer::order_before_unless_failed(c10::Stream stream) const {
  wait_for_host();
  if (!task_ || !task_->error) order_before(stream);
}

void Transfer::wait() const {
  if (const auto* queued = event()) without_gil([&] { queued->synchronize(); });
}

}  // namespace memkit::tiers

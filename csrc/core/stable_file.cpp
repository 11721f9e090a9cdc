#include "core/stable_file.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <filesystem>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace memkit {

// A thread that answers the kernel when a writer wants a leased file. It needs no GIL, which the writer may hold.
class LeaseKeeper {
 public:
  static void lease(const std::shared_ptr<StableFile>& file) {
    static std::mutex starting;
    static LeaseKeeper* keeper = nullptr;
    std::lock_guard lock(starting);
    if (!keeper || keeper->process_ != getpid()) keeper = new LeaseKeeper;
    keeper->add(file);
  }

 private:
  // Sent to this thread alone, and ignored by default should it ever reach another.
  static constexpr int kSignal = SIGURG;

  LeaseKeeper() {
    std::promise<pid_t> started;
    auto thread = started.get_future();
    std::thread([this, started = std::move(started)]() mutable {
      sigset_t signals;
      sigfillset(&signals);
      pthread_sigmask(SIG_BLOCK, &signals, nullptr);
      sigemptyset(&signals);
      sigaddset(&signals, kSignal);
      started.set_value(gettid());
      for (;;)
        if (sigwaitinfo(&signals, nullptr) == kSignal) answer();
    }).detach();
    thread_ = thread.get();
  }

  void add(const std::shared_ptr<StableFile>& file) {
    std::lock_guard lock(mutex_);
    const f_owner_ex owner{F_OWNER_TID, thread_};
    if (fcntl(file->descriptor_, F_SETSIG, kSignal) || fcntl(file->descriptor_, F_SETOWN_EX, &owner) ||
        fcntl(file->descriptor_, F_SETLEASE, F_RDLCK))
      return;
    file->leased_by_ = process_;
    std::erase_if(files_, [](const auto& known) { return known.expired(); });
    files_.push_back(file);
  }

  void answer() {
    std::lock_guard lock(mutex_);
    for (const auto& known : files_)
      if (auto file = known.lock()) file->give_way_to_waiting_writer();
  }

  const pid_t process_ = getpid();
  pid_t thread_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<StableFile>> files_;
};

// Held while the private copy is made. A mutex would stay locked in a child that is forked meanwhile.
class StableFile::Moving {
 public:
  explicit Moving(StableFile& file) : holder_(file.moved_by_) {
    for (const pid_t self = getpid(); holder_.exchange(self) == self;)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Moving(const Moving&) = delete;
  ~Moving() { holder_ = 0; }

 private:
  std::atomic<pid_t>& holder_;
};

StableFile::StableFile(int descriptor, std::string name)
    : name_(std::move(name)), descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  if (descriptor_ < 0 || fstat(descriptor_, &identity_))
    throw std::system_error(errno, std::generic_category(), "cannot keep " + name_ + " open");
}

std::shared_ptr<StableFile> StableFile::watch(int descriptor, std::string name) {
  std::shared_ptr<StableFile> file(new StableFile(descriptor, std::move(name)));
  LeaseKeeper::lease(file);
  if (!file->leased_by_ && file->is_open_for_writing_here()) file->prepare_for_write();
  return file;
}

StableFile::~StableFile() {
  end_lease();  // A forked child shares the lease, and would keep it with nobody to answer for it.
  close(descriptor_);
}

void StableFile::read(void* into, size_t size, int64_t offset) {
  while (!read_if_unchanged(into, size, offset)) {
    // While a writer waits, a touch cannot be told from a write. The end of the lease settles it.
    give_way_to_waiting_writer();
    if (Moving settled(*this); has_changed())
      throw std::runtime_error(name_ + " has changed since tensors were bound to it. Load it again.");
  }
}

bool StableFile::read_if_unchanged(void* into, size_t size, int64_t offset) const {
  const bool was_private = is_private_;
  size_t done = 0;
  while (done < size) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(into) + done, size - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot read " + name_);
    done += std::max<ssize_t>(count, 0);
  }
  // Afterwards, so that a write during the read is seen too.
  if (!was_private && (moved_by_ == getpid() || has_changed() || is_private_)) return false;
  if (done < size) throw std::runtime_error(name_ + " ends before a tensor that is bound to it does.");
  return true;
}

bool StableFile::depends_on(const struct stat& status) const {
  return !is_private_ && status.st_dev == identity_.st_dev && status.st_ino == identity_.st_ino;
}

bool StableFile::has_changed() const {
  struct stat now;
  if (is_private_) return false;
  if (fstat(descriptor_, &now) || now.st_size != identity_.st_size) return true;
  const bool same_time =
      now.st_mtim.tv_sec == identity_.st_mtim.tv_sec && now.st_mtim.tv_nsec == identity_.st_mtim.tv_nsec;
  // Under a lease nobody has written, so a new time is only a touch.
  return !same_time && !(leased_by_ && fcntl(descriptor_, F_GETLEASE) == F_RDLCK);
}

bool StableFile::is_open_for_writing_here() const {
  std::error_code ignored;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int descriptor = std::stoi(link.path().filename());
    struct stat status;
    if (fstat(descriptor, &status) == 0 && depends_on(status) && (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY)
      return true;
  }
  return false;
}

// The descriptor of a copy that has no name, or -1 and the cause in `errno`.
int StableFile::copy() const {
  auto fill = [&](int copy) {
    off_t copied = 0;
    while (copy >= 0 && sendfile(copy, descriptor_, &copied, 1 << 30) > 0) {
    }
    if (copy < 0 || copied == identity_.st_size) return copy;
    const int error = errno;
    close(copy);
    errno = error;
    return -1;
  };
  // Beside the file first, because the temporary folder is often memory.
  const auto beside = std::filesystem::path(name_).parent_path();
  if (const int copy = fill(open(beside.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)); copy >= 0) return copy;
  std::error_code ignored;
  std::string path = std::filesystem::temp_directory_path(ignored) / "torch-memkit-XXXXXX";
  const int copy = mkostemp(path.data(), O_CLOEXEC);
  if (copy >= 0) unlink(path.c_str());
  return fill(copy);
}

// True if the lease has kept all writers out. The kernel takes it away from a holder that is too slow.
bool StableFile::end_lease() {
  return leased_by_.exchange(0) == getpid() && fcntl(descriptor_, F_SETLEASE, F_UNLCK) == 0;
}

void StableFile::read_from_now_on(int copy) {
  if (dup3(copy, descriptor_, O_CLOEXEC) >= 0) is_private_ = true;
  close(copy);
}

void StableFile::prepare_for_write() {
  give_way_to_waiting_writer();
  Moving moving(*this);
  if (is_private_) return;
  const int own = has_changed() ? -1 : copy(), error = errno;
  if (has_changed()) {
    if (own >= 0) close(own);
    throw std::runtime_error(name_ + " was not opened for writing. Another process has changed it since tensors were " +
                             "bound to it, so saving those would fail and leave it empty. Drop them first.");
  }
  if (own < 0)
    throw std::system_error(error, std::generic_category(),
                            name_ + " cannot be written: tensors are bound to it, and copying it for them failed");
  end_lease();
  read_from_now_on(own);
}

// If the copy fails, or takes longer than the kernel waits, the writer goes ahead and later reads raise.
void StableFile::give_way_to_waiting_writer() {
  Moving moving(*this);
  if (leased_by_ != getpid() || fcntl(descriptor_, F_GETLEASE) == F_RDLCK) return;
  const int own = copy();
  const bool looks_changed = has_changed(), writer_waited = end_lease();
  if (own < 0) return;
  if (writer_waited || !looks_changed) return read_from_now_on(own);
  close(own);
}

}  // namespace memkit

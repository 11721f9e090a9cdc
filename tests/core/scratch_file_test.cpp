// Extents keep their bytes, also for a forked child, and the disk's own count of blocks stays near what is live.
#include "core/scratch_file.h"

#include <pthread.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "check.h"

namespace {

namespace fs = std::filesystem;

struct Written {
  std::shared_ptr<memkit::ScratchExtent> extent;
  size_t size;
  char fill;

  bool is_intact() const {
    std::vector<char> bytes(size);
    extent->read(bytes.data(), size, 0);
    return bytes == std::vector<char>(size, fill);
  }
};

size_t bytes_on_disk() {
  size_t total = 0;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    struct stat status;
    if (fs::read_symlink(entry).string().find("torch-memkit-") != std::string::npos &&
        stat(entry.path().c_str(), &status) == 0)
      total += status.st_blocks * 512;
  }
  return total;
}

}  // namespace

int main() {
  namespace forks = memkit::forks;
  pthread_atfork(forks::before_fork, [] { forks::after_fork(false); }, [] { forks::after_fork(true); });
  std::mt19937 random(1);
  const auto file = std::make_shared<memkit::ScratchFile>(fs::temp_directory_path());
  std::vector<Written> extents;
  size_t live = 0;
  auto add = [&] {
    const size_t size = 1 + random() % (random() % 9 ? 100'000 : 4'000'000);
    extents.push_back({file->allocate(size), size, char(random())});
    extents.back().extent->write(std::vector<char>(size, extents.back().fill).data(), size, 0);
    live += size;
  };
  auto drop = [&] {
    std::swap(extents[random() % extents.size()], extents.back());
    CHECK(extents.back().is_intact());
    live -= extents.back().size;
    extents.pop_back();
  };
  auto is_near_live = [&] { return bytes_on_disk() <= live * 3 / 2 + 2 * memkit::ScratchFile::kSpareBytes; };

  for (size_t most : {100 << 20, 1 << 20, 40 << 20}) {
    for (int round = 0; round < 600; ++round) {
      add();
      while (live > most) drop();
      CHECK(is_near_live());
    }
  }

  int signal[2];
  CHECK(pipe(signal) == 0);
  const pid_t child = fork();
  if (child == 0) {
    char byte;
    _exit(read(signal[0], &byte, 1) != 1 || !std::ranges::all_of(extents, &Written::is_intact));
  }
  while (!extents.empty()) drop();
  for (int round = 0; round < 200; ++round) add();
  int status;
  CHECK(write(signal[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
  while (extents.size() > 1) drop();
  add();
  CHECK(is_near_live());
}

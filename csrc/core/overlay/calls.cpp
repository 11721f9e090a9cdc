// A stand-in for each function of the C library that takes a path. Each asks the tree where the call should go, and
// makes the real call there. The names that end in 64 mean the same on a 64-bit system.
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <utime.h>

#include <climits>
#include <cstdio>
#include <cstring>
#include <functional>

#include "core/overlay/listings.h"
#include "core/overlay/session.h"

namespace memkit::overlay {
namespace {

using Name = const char*;

template <class Result>
Result failed(int error) {
  errno = error;
  if constexpr (std::is_pointer_v<Result>) {
    return nullptr;
  } else {
    return -1;
  }
}

int status_of(int error) { return error ? failed<int>(error) : 0; }

// An allocator may read these as it starts, so they are told apart before anything is allocated.
bool is_left_to_kernel(Name name) {
  const std::string_view path = name ? name : "";
  return path.empty() || path.starts_with("/proc/") || path.starts_with("/sys/");
}

// Calls `plain(folder, name)` if the overlay has no part in it, and otherwise `diverted(tree, place)`.
template <class Plain, class Diverted>
auto at_place(int folder, Name name, bool follows_link, Plain plain, Diverted diverted) {
  using Result = decltype(plain(folder, name));
  const int error_before = errno;
  const Entered entered;
  if (!entered.tree || is_left_to_kernel(name)) return plain(folder, name);
  const Place place = entered.tree->find(folder, name, follows_link);
  errno = error_before;
  if (place.error) return failed<Result>(place.error);
  return place.is_foreign ? plain(folder, place.path.c_str()) : Result(diverted(*entered.tree, place));
}

// Calls `call(folder, name)` on the target that `choose` gives.
template <class Choose, class Call>
auto at_target(int folder, Name name, bool follows_link, Choose choose, Call call) {
  return at_place(folder, name, follows_link, call, [&](const Tree& tree, const Place& place) {
    const Target target = choose(tree, place);
    return target.error ? failed<decltype(call(folder, name))>(target.error) : call(AT_FDCWD, target.path.c_str());
  });
}

template <class Call>
auto reading(int folder, Name name, bool follows_link, Call call) {
  return at_target(folder, name, follows_link, std::mem_fn(&Tree::for_reading), call);
}

template <class Call>
auto changing(int folder, Name name, bool follows_link, Call call) {
  auto choose = [](const Tree& tree, const Place& place) { return tree.for_changing(place); };
  return at_target(folder, name, follows_link, choose, call);
}

template <class Call>
auto creating(int folder, Name name, Call call) {
  return at_target(folder, name, /*follows_link=*/false, std::mem_fn(&Tree::for_creating), call);
}

template <class Call>
auto opening(int folder, Name name, int flags, Call call) {
  const bool follows_link = !(flags & O_NOFOLLOW) && !((flags & O_CREAT) && (flags & O_EXCL));
  auto choose = [&](const Tree& tree, const Place& place) { return tree.for_opening(place, flags); };
  return at_target(folder, name, follows_link, choose, call);
}

bool follows(int flags) { return !(flags & AT_SYMLINK_NOFOLLOW); }

// Opening.

// The real function is variadic. On the 64-bit systems that torch runs on, the mode is passed in the same way.
int open_at(int folder, Name name, int flags, mode_t mode) {
  return opening(folder, name, flags, [&](int at, Name path) { return openat(at, path, flags, mode); });
}

int flags_of(std::string_view mode) {
  const int access = mode.find('+') != mode.npos ? O_RDWR : mode.starts_with('r') ? O_RDONLY : O_WRONLY;
  const int creation = mode.starts_with('w') ? O_CREAT | O_TRUNC : mode.starts_with('a') ? O_CREAT | O_APPEND : 0;
  return access | creation | (mode.substr(0, mode.find(',')).find('x') != mode.npos ? O_EXCL : 0);
}

// `make` fills in the last six letters before the suffix, which then go back into the caller's pattern.
template <class Make>
auto with_random_name(char* pattern, size_t suffix, Make make) {
  constexpr size_t kLetters = 6;
  return creating(AT_FDCWD, pattern, [&](int, Name path) {
    std::string filled = path;
    const auto result = make(filled.data());
    if (const size_t length = std::strlen(pattern), tail = suffix + kLetters; std::min(length, filled.size()) >= tail)
      filled.copy(pattern + length - tail, kLetters, filled.size() - tail);
    return result;
  });
}

int make_temporary_file(char* pattern, int suffix, int flags) {
  return with_random_name(pattern, suffix, [&](char* path) { return mkostemps(path, suffix, flags); });
}

char* make_temporary_folder(char* pattern) {
  return with_random_name(pattern, 0, [](char* path) { return mkdtemp(path) ? 0 : -1; }) == 0 ? pattern : nullptr;
}

// Looking.

int stat_at(int folder, Name name, struct stat* status, int flags) {
  return reading(folder, name, follows(flags), [&](int at, Name path) { return fstatat(at, path, status, flags); });
}

int access_at(int folder, Name name, int mode, int flags) {
  return reading(folder, name, follows(flags), [&](int at, Name path) { return faccessat(at, path, mode, flags); });
}

ssize_t read_link_at(int folder, Name name, char* target, size_t size) {
  return reading(folder, name, false, [&](int at, Name path) { return readlinkat(at, path, target, size); });
}

char* real_path(Name name, char* result) {
  return at_place(
      AT_FDCWD, name, true, [&](int, Name path) { return realpath(path, result); },
      [&](const Tree&, const Place& place) {
        if (!place.type || place.path.size() >= PATH_MAX) return failed<char*>(place.type ? ENAMETOOLONG : ENOENT);
        return result ? std::strcpy(result, place.path.c_str()) : strdup(place.path.c_str());
      });
}

char* current_folder(char* buffer, size_t size) {
  const Entered entered;
  char* result = getcwd(buffer, size);
  return result && entered.tree ? std::strcpy(result, entered.tree->as_seen(result).c_str()) : result;
}

// Changing names.

int make_folder_at(int folder, Name name, mode_t mode) {
  return at_place(
      folder, name, false, [&](int at, Name path) { return mkdirat(at, path, mode); },
      [&](const Tree& tree, const Place& place) { return status_of(tree.make_folder(place, mode)); });
}

int unlink_at(int folder, Name name, int flags) {
  return at_place(
      folder, name, false, [&](int at, Name path) { return unlinkat(at, path, flags); },
      [&](const Tree& tree, const Place& place) { return status_of(tree.remove(place, flags & AT_REMOVEDIR)); });
}

int remove_either(Name name) {
  const int status = unlink_at(AT_FDCWD, name, 0);
  return status != 0 && errno == EISDIR ? unlink_at(AT_FDCWD, name, AT_REMOVEDIR) : status;
}

// `plain(folder, name, new folder, new name)` is the real call, and `diverted(tree, from, to)` returns an error number.
template <class Plain, class Diverted>
int between(int folder, Name name, bool follows_link, int new_folder, Name new_name, Plain plain, Diverted diverted) {
  const Entered entered;
  if (!entered.tree || !new_name || !*new_name) return plain(folder, name, new_folder, new_name);
  const Place to = entered.tree->find(new_folder, new_name, /*follows_link=*/false);
  const Place from = name && *name ? entered.tree->find(folder, name, follows_link) : Place{"", "", "", 0, false, true};
  if (from.error || to.error) return failed<int>(from.error ? from.error : to.error);
  if (!from.is_foreign && !to.is_foreign) return status_of(diverted(*entered.tree, from, to));
  if (!from.is_foreign) return failed<int>(EXDEV);
  // Such as a file with no name, which is being given one.
  const Target target = to.is_foreign ? Target{to.path} : entered.tree->for_creating(to);
  return target.error ? failed<int>(target.error) : plain(folder, name, AT_FDCWD, target.path.c_str());
}

int rename_at(int folder, Name name, int new_folder, Name new_name, unsigned flags) {
  return between(
      folder, name, false, new_folder, new_name,
      [&](int a, Name from, int b, Name to) { return renameat2(a, from, b, to, flags); },
      [&](const Tree& tree, const Place& from, const Place& to) {
        if (flags & ~RENAME_NOREPLACE) return EINVAL;  // As a file system that cannot exchange names answers.
        return flags && to.type ? EEXIST : tree.rename(from, to);
      });
}

int link_at(int folder, Name name, int new_folder, Name new_name, int flags) {
  return between(
      folder, name, flags & AT_SYMLINK_FOLLOW, new_folder, new_name,
      [&](int a, Name from, int b, Name to) { return linkat(a, from, b, to, flags); }, std::mem_fn(&Tree::link));
}

int symlink_at(Name target, int folder, Name name) {
  return creating(folder, name, [&](int at, Name path) { return symlinkat(target, at, path); });
}

int make_pipe_at(int folder, Name name, mode_t mode) {
  return creating(folder, name, [&](int at, Name path) { return mkfifoat(at, path, mode); });
}

// Changing attributes.

int change_mode_at(int folder, Name name, mode_t mode, int flags) {
  return changing(folder, name, follows(flags), [&](int at, Name path) { return fchmodat(at, path, mode, flags); });
}

int change_owner_at(int folder, Name name, uid_t user, gid_t group, int flags) {
  auto call = [&](int at, Name path) { return fchownat(at, path, user, group, flags); };
  return changing(folder, name, follows(flags), call);
}

int change_times_at(int folder, Name name, const timespec* times, int flags) {
  return changing(folder, name, follows(flags), [&](int at, Name path) { return utimensat(at, path, times, flags); });
}

int truncate_file(Name name, off_t length) {
  return opening(AT_FDCWD, name, O_WRONLY | (length ? 0 : O_TRUNC),
                 [&](int, Name path) { return truncate(path, length); });
}

}  // namespace

const StandIns& stand_ins() {
  static const auto& table = *[] {
    constexpr int kHere = AT_FDCWD, kNoFollow = AT_SYMLINK_NOFOLLOW;
    auto* table = new StandIns;
    auto add = [&](std::initializer_list<std::string_view> names, auto function) {
      for (auto name : names) table->emplace(name, reinterpret_cast<void*>(+function));
    };
// For a function whose first argument is the path. The stand-in has its other parameters, and passes these on.
#define MEMKIT_BY_PATH(use, follows_link, function, parameters, ...)                                         \
  add({#function, #function "64"}, [] parameters {                                                           \
    return use(AT_FDCWD, name, follows_link, [&](int, Name path) { return function(path, ##__VA_ARGS__); }); \
  })

    add({"openat", "openat64", "__openat_2", "__openat64_2"}, &open_at);
    add({"open", "open64", "__open_2", "__open64_2"},
        [](Name name, int flags, mode_t mode) { return open_at(kHere, name, flags, mode); });
    add({"creat", "creat64"},
        [](Name name, mode_t mode) { return open_at(kHere, name, O_WRONLY | O_CREAT | O_TRUNC, mode); });
    add({"fopen", "fopen64"}, [](Name name, Name mode) {
      return opening(kHere, name, flags_of(mode), [&](int, Name path) { return fopen(path, mode); });
    });
    add({"freopen", "freopen64"}, [](Name name, Name mode, FILE* stream) {
      return opening(kHere, name, flags_of(mode), [&](int, Name path) { return freopen(path, mode, stream); });
    });
    add({"mkostemps", "mkostemps64"}, &make_temporary_file);
    add({"mkstemps", "mkstemps64"}, [](char* pattern, int suffix) { return make_temporary_file(pattern, suffix, 0); });
    add({"mkostemp", "mkostemp64"}, [](char* pattern, int flags) { return make_temporary_file(pattern, 0, flags); });
    add({"mkstemp", "mkstemp64"}, [](char* pattern) { return make_temporary_file(pattern, 0, 0); });
    add({"mkdtemp"}, &make_temporary_folder);

    // Libraries that were built for an older C library give the version of `struct stat` first.
    using Status = struct stat*;
    add({"fstatat", "fstatat64"}, &stat_at);
    add({"stat", "stat64"}, [](Name name, Status status) { return stat_at(kHere, name, status, 0); });
    add({"lstat", "lstat64"}, [](Name name, Status status) { return stat_at(kHere, name, status, kNoFollow); });
    add({"__xstat", "__xstat64"}, [](int, Name name, Status status) { return stat_at(kHere, name, status, 0); });
    add({"__lxstat", "__lxstat64"},
        [](int, Name name, Status status) { return stat_at(kHere, name, status, kNoFollow); });
    add({"__fxstatat", "__fxstatat64"},
        [](int, int folder, Name name, Status status, int flags) { return stat_at(folder, name, status, flags); });
    add({"statx"}, [](int folder, Name name, int flags, unsigned mask, struct statx* status) {
      // Rust asks with no name and no buffer, to learn whether the call exists.
      auto call = [&](int at, Name path) { return int(syscall(SYS_statx, at, path, flags, mask, status)); };
      return reading(folder, name, follows(flags), call);
    });
    add({"faccessat"}, &access_at);
    add({"access"}, [](Name name, int mode) { return access_at(kHere, name, mode, 0); });
    add({"euidaccess", "eaccess"}, [](Name name, int mode) { return access_at(kHere, name, mode, AT_EACCESS); });
    add({"readlinkat"}, &read_link_at);
    add({"readlink"}, [](Name name, char* target, size_t size) { return read_link_at(kHere, name, target, size); });
    add({"realpath", "__realpath_chk"}, &real_path);
    add({"getcwd"}, &current_folder);
    MEMKIT_BY_PATH(reading, true, chdir, (Name name));
    MEMKIT_BY_PATH(reading, true, statvfs, (Name name, struct statvfs * status), status);
    MEMKIT_BY_PATH(reading, true, statfs, (Name name, struct statfs * status), status);
    MEMKIT_BY_PATH(reading, true, getxattr, (Name name, Name key, void* value, size_t size), key, value, size);
    MEMKIT_BY_PATH(reading, false, lgetxattr, (Name name, Name key, void* value, size_t size), key, value, size);
    MEMKIT_BY_PATH(reading, true, listxattr, (Name name, char* keys, size_t size), keys, size);
    MEMKIT_BY_PATH(reading, false, llistxattr, (Name name, char* keys, size_t size), keys, size);

    add({"mkdirat"}, &make_folder_at);
    add({"mkdir"}, [](Name name, mode_t mode) { return make_folder_at(kHere, name, mode); });
    add({"unlinkat"}, &unlink_at);
    add({"unlink"}, [](Name name) { return unlink_at(kHere, name, 0); });
    add({"rmdir"}, [](Name name) { return unlink_at(kHere, name, AT_REMOVEDIR); });
    add({"remove"}, &remove_either);
    add({"renameat2"}, &rename_at);
    add({"renameat"}, [](int a, Name from, int b, Name to) { return rename_at(a, from, b, to, 0); });
    add({"rename"}, [](Name from, Name to) { return rename_at(kHere, from, kHere, to, 0); });
    add({"linkat"}, &link_at);
    add({"link"}, [](Name from, Name to) { return link_at(kHere, from, kHere, to, 0); });
    add({"symlinkat"}, &symlink_at);
    add({"symlink"}, [](Name target, Name name) { return symlink_at(target, kHere, name); });
    add({"mkfifoat"}, &make_pipe_at);
    add({"mkfifo"}, [](Name name, mode_t mode) { return make_pipe_at(kHere, name, mode); });

    add({"truncate", "truncate64"}, &truncate_file);
    add({"fchmodat"}, &change_mode_at);
    add({"chmod"}, [](Name name, mode_t mode) { return change_mode_at(kHere, name, mode, 0); });
    add({"lchmod"}, [](Name name, mode_t mode) { return change_mode_at(kHere, name, mode, kNoFollow); });
    add({"fchownat"}, &change_owner_at);
    add({"chown"}, [](Name name, uid_t user, gid_t group) { return change_owner_at(kHere, name, user, group, 0); });
    add({"lchown"},
        [](Name name, uid_t user, gid_t group) { return change_owner_at(kHere, name, user, group, kNoFollow); });
    add({"utimensat"}, &change_times_at);
    MEMKIT_BY_PATH(changing, true, utime, (Name name, const utimbuf* times), times);
    MEMKIT_BY_PATH(changing, true, utimes, (Name name, const timeval* times), times);
    MEMKIT_BY_PATH(changing, false, lutimes, (Name name, const timeval* times), times);
    MEMKIT_BY_PATH(changing, true, setxattr, (Name name, Name key, Name value, size_t size, int flags), key, value,
                   size, flags);
    MEMKIT_BY_PATH(changing, false, lsetxattr, (Name name, Name key, Name value, size_t size, int flags), key, value,
                   size, flags);
    MEMKIT_BY_PATH(changing, true, removexattr, (Name name, Name key), key);
    MEMKIT_BY_PATH(changing, false, lremovexattr, (Name name, Name key), key);
#undef MEMKIT_BY_PATH

    add({"opendir"}, [](Name name) {
      return start_listing(reading(kHere, name, true, [](int, Name path) { return opendir(path); }));
    });
    add({"fdopendir"}, [](int folder) { return start_listing(fdopendir(folder)); });
    add({"readdir", "readdir64"}, &read_listing);
    add({"rewinddir"}, [](DIR* stream) { rewinddir(start_listing(stream)); });
    add({"closedir"}, [](DIR* stream) {
      forget_listing(stream);
      return closedir(stream);
    });
    return table;
  }();
  return table;
}

}  // namespace memkit::overlay

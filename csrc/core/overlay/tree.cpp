#include "core/overlay/tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <optional>

namespace memkit::overlay {
namespace {

namespace fs = std::filesystem;

// The rest of such a link's target is the real path that its name stands for, or nothing for a deleted name.
constexpr std::string_view kMarker = "\x01torch-memkit:";
// A marker inside a folder, if the real folder that it is merged with is not the usual one.
constexpr std::string_view kOrigin = ".torch-memkit-origin";
constexpr int kMostLinks = 40;
// Python's bytecode, and the parts of a Hugging Face cache, which may lie in any folder.
constexpr std::string_view kCacheNames[] = {"__pycache__", "models--", "datasets--", "spaces--", ".locks"};

std::string joined(const std::string& folder, std::string_view name) {
  return (folder == "/" ? "" : folder) + "/" + std::string(name);
}

std::string parent_of(const std::string& path) { return path.substr(0, std::max<size_t>(path.rfind('/'), 1)); }

mode_t type_of(const std::string& path) {
  struct stat status;
  return !path.empty() && lstat(path.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

std::string target_of(const std::string& link) {
  char target[PATH_MAX];
  return std::string(target, std::max<ssize_t>(readlink(link.c_str(), target, sizeof target), 0));
}

std::optional<std::string> read_marker(const std::string& link) {
  const auto target = target_of(link);
  return target.starts_with(kMarker) ? std::optional(target.substr(kMarker.size())) : std::nullopt;
}

int error_of(int status) { return status == 0 ? 0 : errno; }

int write_marker(const std::string& link, const std::string& real) {
  unlink(link.c_str());
  return error_of(symlink((std::string(kMarker) + real).c_str(), link.c_str()));
}

// As the real call would be refused.
int error_of_writing(const std::string& real) {
  return type_of(real) && faccessat(AT_FDCWD, real.c_str(), W_OK, AT_EACCESS) != 0 ? errno : 0;
}

int error_of_writing_beside(const Place& place) {
  return place.beneath.empty() ? 0 : error_of_writing(parent_of(place.beneath));
}

// The last name ends up at the front.
void push_names(std::vector<std::string>& names, const std::string& path) {
  const size_t before = names.size();
  for (const auto& name : fs::path(path).relative_path())
    if (!name.empty()) names.push_back(name);
  std::reverse(names.begin() + before, names.end());
}

void erase_all(const std::string& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

}  // namespace

Tree::Tree(std::string scratch) : scratch_(std::move(scratch)), changes_(scratch_ + "/changes") {
  fs::create_directory(changes_);
  fs::create_directory(scratch_ + "/rules");
}

std::string Tree::rule_file(const std::string& path) const {
  return scratch_ + "/rules/" + std::to_string(std::hash<std::string>()(path));
}

void Tree::set_rule(const std::string& folder, Rule rule) const {
  write_marker(rule_file(folder), std::string(1, char(rule)));
}

Rule Tree::rule_for(const std::string& path) const {
  // The path is empty if the way to it is broken.
  for (auto part = path; part.starts_with("/") && part != "/"; part = parent_of(part)) {
    if (const auto rule = read_marker(rule_file(part))) return Rule(rule->at(0));
    const auto name = std::string_view(part).substr(part.rfind('/') + 1);
    if (std::ranges::any_of(kCacheNames, [&](auto start) { return name.starts_with(start); }) &&
        type_of(parent_of(part)))
      return Rule::kCache;
  }
  return Rule::kDiverted;
}

bool Tree::is_written_for_real(const Place& place) const {
  return place.real == place.path && !(place.has_copy && place.type != S_IFDIR) &&
         rule_for(place.path) != Rule::kDiverted;
}

bool Tree::outlasts_run(const std::string& actual) const {
  return !actual.starts_with(scratch_ + "/") && rule_for(actual) != Rule::kTemporary;
}

std::string Tree::as_seen(const std::string& actual) const {
  return actual.starts_with(changes_ + "/") ? actual.substr(changes_.size()) : actual;
}

Place Tree::step(const Place& folder, const std::string& name) const {
  const auto beneath = folder.real.empty() ? "" : joined(folder.real, name);
  Place place{joined(folder.path, name), beneath, beneath};
  const auto copy = copy_of(place.path);
  const mode_t copied = folder.has_copy ? type_of(copy) : 0;
  if (const auto marked = copied == S_IFLNK ? read_marker(copy) : std::nullopt) {
    place.real = *marked;
  } else if (copied) {
    place.has_copy = true;
    place.real = copied == S_IFDIR ? read_marker(joined(copy, kOrigin)).value_or(beneath) : "";
  }
  errno = ENOENT;
  place.type = place.has_copy ? copied : type_of(place.real);
  if (!place.type && errno != ENOENT && errno != ENOTDIR) place.error = errno;
  place.is_foreign = place.path == "/proc" || place.path == "/sys" || place.path == scratch_;
  return place;
}

Place Tree::find(int folder, const char* name, bool follows_link) const {
  const bool must_be_folder = std::string_view(name).ends_with('/');
  std::vector<std::string> names;
  push_names(names, name);
  if (name[0] != '/') {
    char current[PATH_MAX];
    const std::string start = folder != AT_FDCWD                ? target_of("/proc/self/fd/" + std::to_string(folder))
                              : getcwd(current, sizeof current) ? current
                                                                : "";
    if (!start.starts_with('/')) return {name, "", "", 0, false, /*is_foreign=*/true};
    push_names(names, as_seen(start));
  }
  auto broken = [](int error) { return Place{"", "", "", 0, false, false, error}; };
  std::vector<Place> way{{"/", "/", "/", S_IFDIR, /*has_copy=*/true}};
  for (int links = 0; !names.empty();) {
    const auto next = std::move(names.back());
    names.pop_back();
    if (way.back().is_foreign) {
      way.back().path = joined(way.back().path, next);
    } else if (way.back().type != S_IFDIR) {
      return broken(way.back().type ? ENOTDIR : ENOENT);
    } else if (next == "..") {
      way.resize(std::max<size_t>(way.size() - 1, 1));
    } else if (next != ".") {
      auto place = step(way.back(), next);
      if (place.error) return place;
      if (place.type != S_IFLNK || (names.empty() && !follows_link && !must_be_folder)) {
        way.push_back(std::move(place));
        continue;
      }
      if (++links > kMostLinks) return broken(ELOOP);
      const auto target = target_of(place.has_copy ? copy_of(place.path) : place.real);
      if (target.starts_with('/')) way.resize(1);
      push_names(names, target);
    }
  }
  return must_be_folder && way.back().type && way.back().type != S_IFDIR ? broken(ENOTDIR) : way.back();
}

// Gives the folder, and all those above it, a copy that can hold changes. It shows the same names as before.
int Tree::copy_folder(const Place& folder) const {
  if (folder.has_copy) return 0;
  if (const int error = copy_folder(find(AT_FDCWD, parent_of(folder.path).c_str(), false))) return error;
  const auto copy = copy_of(folder.path);
  if (folder.real != folder.beneath) unlink(copy.c_str());
  if (mkdir(copy.c_str(), 0700) != 0 && errno != EEXIST) return errno;
  return folder.real == folder.beneath ? 0 : write_marker(joined(copy, kOrigin), folder.real);
}

// The path of the place's copy, with the folders above it made and any marker taken away.
Target Tree::in_scratch(const Place& place) const {
  const auto copy = copy_of(place.path);
  const int error = copy_folder(find(AT_FDCWD, parent_of(place.path).c_str(), false));
  if (!error && read_marker(copy)) unlink(copy.c_str());
  return {copy, error};
}

// The folder that it goes into may be one that the run has only believed to make.
Target Tree::on_disk(const Place& place) const {
  std::error_code error;
  fs::create_directories(parent_of(place.path), error);
  return {place.path, error.value()};
}

Target Tree::for_reading(const Place& place) const {
  if (!place.type) return {"", ENOENT};
  if (place.type != S_IFDIR) return {place.has_copy ? copy_of(place.path) : place.real};
  // A folder may be opened, and `as_seen` must then be able to tell its path from the descriptor.
  if (place.real == place.path && (!place.has_copy || type_of(place.real) == S_IFDIR)) return {place.real};
  return {copy_of(place.path), copy_folder(place)};
}

Target Tree::for_changing(const Place& place, bool keeps_contents) const {
  if (!place.type) return {"", ENOENT};
  if (is_written_for_real(place) && type_of(place.real)) return {place.real};
  if (place.has_copy || place.type == S_IFDIR) return {copy_of(place.path), copy_folder(place)};
  if (place.type != S_IFREG && place.type != S_IFLNK) return {place.real};
  // Under another name first, so that no other thread sees half of it.
  const auto partial = scratch_ + "/partial-" + std::to_string(gettid());
  struct stat status;
  std::error_code error;
  if (lstat(place.real.c_str(), &status) != 0) return {"", errno};
  unlink(partial.c_str());
  if (keeps_contents) {
    fs::copy(place.real, partial, fs::copy_options::copy_symlinks, error);
  } else {
    close(creat(partial.c_str(), status.st_mode & ALLPERMS));
  }
  if (error) return {"", error.value()};
  const timespec times[] = {status.st_atim, status.st_mtim};
  utimensat(AT_FDCWD, partial.c_str(), times, AT_SYMLINK_NOFOLLOW);
  auto target = in_scratch(place);
  if (!target.error && !type_of(target.path)) target.error = error_of(::rename(partial.c_str(), target.path.c_str()));
  return target;
}

Target Tree::for_creating(const Place& place) const {
  if (place.type) return {"", EEXIST};
  if (is_written_for_real(place)) return on_disk(place);
  if (const int error = error_of_writing_beside(place)) return {"", error};
  return in_scratch(place);
}

Target Tree::for_opening(const Place& place, int flags) const {
  const bool writes = (flags & (O_ACCMODE | O_TRUNC)) != O_RDONLY && !(flags & O_PATH);
  const bool appends_for_real = writes && (flags & (O_APPEND | O_TRUNC)) == O_APPEND && place.real == place.path;
  if (!place.type) {
    if (!(flags & O_CREAT)) return {"", ENOENT};
    return appends_for_real ? on_disk(place) : for_creating(place);
  }
  if ((flags & O_CREAT) && (flags & O_EXCL)) return {"", EEXIST};
  if (!writes || appends_for_real || place.type != S_IFREG) return for_reading(place);
  if (const int error = error_of_writing(place.real)) return {"", error};
  return for_changing(place, /*keeps_contents=*/!(flags & O_TRUNC));
}

Target Tree::for_replacing(const Place& place) const {
  if (place.type && place.type != S_IFREG) return for_reading(place);
  if (const int error = place.type ? error_of_writing(place.real) : error_of_writing_beside(place)) return {"", error};
  return in_scratch(place);
}

int Tree::make_folder(const Place& place, mode_t mode) const {
  const auto target = for_creating(place);
  if (target.error) return target.error;
  const bool is_real = target.path == place.path;
  if (mkdir(target.path.c_str(), is_real ? mode : mode | S_IRWXU) != 0) return errno;
  return place.real == place.beneath ? 0 : write_marker(joined(target.path, kOrigin), "");
}

// Takes away the run's copy, and hides what would show through in its place.
int Tree::hide(const Place& place) const {
  erase_all(copy_of(place.path));
  if (!type_of(place.beneath)) return 0;
  const auto target = in_scratch(place);
  return target.error ? target.error : write_marker(target.path, "");
}

int Tree::remove(const Place& place, bool is_folder) const {
  if (!place.type) return ENOENT;
  if (is_folder != (place.type == S_IFDIR)) return is_folder ? ENOTDIR : EISDIR;
  if (is_folder && !list(place).empty()) return ENOTEMPTY;
  // A socket's name is made by `bind`, for real.
  if ((is_written_for_real(place) || place.type == S_IFSOCK) && ::remove(place.real.c_str()) != 0 && errno != ENOENT)
    return errno;
  const int error = error_of_writing_beside(place);
  return error ? error : hide(place);
}

int Tree::rename(const Place& from, const Place& to) const {
  if (!from.type) return ENOENT;
  if (from.path == to.path) return 0;
  if (to.path.starts_with(from.path + "/")) return EINVAL;
  if (from.path.starts_with(to.path + "/")) return ENOTEMPTY;
  if (to.type && (to.type == S_IFDIR) != (from.type == S_IFDIR)) return to.type == S_IFDIR ? EISDIR : ENOTDIR;
  if (to.type == S_IFDIR && !list(to).empty()) return ENOTEMPTY;
  const bool is_real = !from.has_copy && is_written_for_real(from);
  if (is_real && is_written_for_real(to)) {
    const auto target = on_disk(to);
    return target.error ? target.error : error_of(::rename(from.path.c_str(), to.path.c_str()));
  }
  for (const Place* place : {&from, &to})
    if (const int error = error_of_writing_beside(*place)) return error;
  const auto target = in_scratch(to);
  if (target.error) return target.error;
  if (to.type == S_IFDIR) erase_all(target.path);
  int error = 0;
  if (from.has_copy || (is_real && rule_for(from.path) == Rule::kTemporary)) {
    error = error_of(::rename((from.has_copy ? copy_of(from.path) : from.real).c_str(), target.path.c_str()));
    if (!error && from.type == S_IFDIR)
      error = write_marker(joined(target.path, kOrigin), type_of(from.real) ? from.real : "");
  } else {
    error = write_marker(target.path, from.real);
  }
  return error ? error : hide(from);
}

int Tree::link(const Place& from, const Place& to) const {
  if (!from.type) return ENOENT;
  if (from.type == S_IFDIR) return EPERM;
  if (to.type) return EEXIST;
  const bool is_real = is_written_for_real(from) && is_written_for_real(to);
  const auto target = is_real ? on_disk(to) : for_replacing(to);
  if (target.error) return target.error;
  // A true link to a real file would let a write to the new name reach it.
  if (!is_real && !from.has_copy) return write_marker(target.path, from.real);
  return error_of(::link(for_reading(from).path.c_str(), target.path.c_str()));
}

std::map<std::string, unsigned char> Tree::list(const Place& folder) const {
  std::map<std::string, unsigned char> names;
  auto read = [&](const std::string& path, bool is_copy) {
    DIR* stream = opendir(path.c_str());
    if (!stream) return;
    while (const dirent* entry = readdir(stream)) {
      const std::string name = entry->d_name;
      if (name == "." || name == ".." || name == kOrigin) continue;
      const auto marked = is_copy ? read_marker(joined(path, name)) : std::nullopt;
      names[name] = marked ? IFTODT(type_of(*marked)) : entry->d_type;
      if (marked && !type_of(*marked)) names.erase(name);
    }
    closedir(stream);
  };
  read(folder.real, /*is_copy=*/false);
  if (folder.has_copy) read(copy_of(folder.path), /*is_copy=*/true);
  return names;
}

std::vector<std::string> Tree::changes(bool deleted) const {
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::recursive_directory_iterator at(changes_, error), end; !error && at != end; at.increment(error)) {
    const std::string path = at->path();
    if (at->path().filename() != kOrigin && type_of(path) != S_IFDIR && (read_marker(path) == "") == deleted)
      paths.push_back(as_seen(path));
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace memkit::overlay

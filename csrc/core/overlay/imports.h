// Pointing the calls that loaded libraries make into the C library at other functions.
//
// A library calls `open` through a slot that the loader has filled in. Changing those slots reaches Python and every
// extension alike, needs no privilege, and can be undone. This library's own slots are left alone, so it still reaches
// the real functions. Calls inside the C library, and system calls that a library makes by itself, have no slot.
#pragma once

#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace memkit::overlay {

using StandIns = std::unordered_map<std::string_view, void*>;

// Not safe under threads.
class RedirectedImports {
 public:
  explicit RedirectedImports(const StandIns& stand_ins) : stand_ins_(stand_ins) { cover_new_libraries(); }
  RedirectedImports(const RedirectedImports&) = delete;
  ~RedirectedImports();

  void cover_new_libraries();

 private:
  struct Library;
  struct Slot {
    void** address;
    void *before, *stand_in;
    bool is_read_only;
  };

  void cover(const Library& library);
  static void write(const Slot& slot, void* function);

  const StandIns& stand_ins_;
  std::map<const void*, void*> handles_;  // By each library's program headers. They keep it from being unloaded.
  std::vector<Slot> slots_;
};

}  // namespace memkit::overlay

#include "core/overlay/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <string>

namespace memkit::overlay {

struct RedirectedImports::Library {
  std::string name;
  uintptr_t base;
  std::span<const Elf64_Phdr> segments;

  const Elf64_Phdr* segment_at(uintptr_t address, uint32_t type) const {
    const auto found = std::ranges::find_if(segments, [&](const Elf64_Phdr& segment) {
      return segment.p_type == type && address - (base + segment.p_vaddr) < segment.p_memsz;
    });
    return found == segments.end() ? nullptr : &*found;
  }

  // An entry of the dynamic section, or zero.
  uintptr_t entry(int64_t tag) const {
    for (const Elf64_Phdr& segment : segments) {
      if (segment.p_type != PT_DYNAMIC) continue;
      for (auto* at = reinterpret_cast<const Elf64_Dyn*>(base + segment.p_vaddr); at->d_tag != DT_NULL; ++at)
        if (at->d_tag == tag) return at->d_un.d_val;
    }
    return 0;
  }

  // Some loaders have added the base to such an entry already.
  template <class T>
  const T* table(int64_t tag) const {
    const uintptr_t address = entry(tag);
    return reinterpret_cast<const T*>(address && address < base ? base + address : address);
  }
};

void RedirectedImports::cover_new_libraries() {
  std::vector<Library> libraries;
  auto note = [](dl_phdr_info* info, size_t, void* found) {
    static_cast<std::vector<Library>*>(found)->push_back(
        {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
    return 0;
  };
  dl_iterate_phdr(note, &libraries);
  for (const Library& library : libraries) {
    if (handles_.contains(library.segments.data())) continue;
    // This also waits for another thread that is still loading it.
    void* handle = dlopen(library.name.empty() ? nullptr : library.name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) continue;
    handles_[library.segments.data()] = handle;
    if (!library.segment_at(reinterpret_cast<uintptr_t>(&RedirectedImports::write), PT_LOAD)) cover(library);
  }
}

void RedirectedImports::cover(const Library& library) {
  const auto* symbols = library.table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = library.table<char>(DT_STRTAB);
  const std::span calls(library.table<Elf64_Rela>(DT_JMPREL), library.entry(DT_PLTRELSZ) / sizeof(Elf64_Rela));
  const std::span pointers(library.table<Elf64_Rela>(DT_RELA), library.entry(DT_RELASZ) / sizeof(Elf64_Rela));
  // Those at the start name no symbol.
  for (const auto relocations : {calls, pointers.subspan(std::min(library.entry(DT_RELACOUNT), pointers.size()))}) {
    for (const Elf64_Rela& relocation : relocations) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF || relocation.r_addend != 0) continue;
      const auto stand_in = stand_ins_.find(names + symbol.st_name);
      if (stand_in == stand_ins_.end()) continue;
      const uintptr_t address = library.base + relocation.r_offset;
      const auto* loaded = library.segment_at(address, PT_LOAD);
      auto** slot = reinterpret_cast<void**>(address);
      if (!loaded || !(loaded->p_flags & PF_W) || !*slot) continue;
      // The loader makes the whole pages of this segment read-only once it has filled them in.
      const auto* sealed = library.segment_at(address, PT_GNU_RELRO);
      const uintptr_t page = getpagesize();
      const bool is_read_only = sealed && address / page < (library.base + sealed->p_vaddr + sealed->p_memsz) / page;
      write(slots_.emplace_back(Slot{slot, *slot, stand_in->second, is_read_only}), stand_in->second);
    }
  }
}

void RedirectedImports::write(const Slot& slot, void* function) {
  const uintptr_t size = getpagesize();
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot.address) / size * size);
  if (slot.is_read_only && mprotect(page, size, PROT_READ | PROT_WRITE) != 0) return;
  __atomic_store_n(slot.address, function, __ATOMIC_RELEASE);
  if (slot.is_read_only) mprotect(page, size, PROT_READ);
}

RedirectedImports::~RedirectedImports() {
  for (const Slot& slot : slots_)
    if (*slot.address == slot.stand_in) write(slot, slot.before);
  for (const auto& [segments, handle] : handles_) dlclose(handle);
}

}  // namespace memkit::overlay

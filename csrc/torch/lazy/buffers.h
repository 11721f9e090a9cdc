// Memory to compute recipes in.
#pragma once

#include "torch/lazy/recipe.h"

namespace memkit::lazy {

// Kernels pick their code by alignment, up to this much.
inline constexpr size_t kAlignment = 256;
// How much of that the device's allocator keeps.
inline size_t alignment_on(c10::Device device) { return device.is_cpu() ? 64 : kAlignment; }

// How far a storage starts past a border that the CPU's allocator would keep, as one that is mapped from a file may.
// Bytes that leave must come back to such an address, or the last bits of results change.
inline size_t misalignment_of(const c10::Storage& storage) { return reinterpret_cast<uintptr_t>(storage.data()) % 64; }

// Ordinary memory, from the device's allocator unless one is given.
c10::Storage allocate(size_t nbytes, c10::Device device, c10::Allocator* allocator = nullptr, size_t misalignment = 0);

// Host address space for a whole storage, of which only the touched pages cost memory. A part of a storage is computed
// at its true offset in here, so that it has the alignment that it has in eager mode.
c10::Storage reserve(size_t nbytes, Range expected, size_t misalignment = 0);

void copy_bytes(const Window& from, const Window& to, Range range);

}  // namespace memkit::lazy

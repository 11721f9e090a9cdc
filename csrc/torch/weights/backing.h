// Where a weight's value lives while it is not resident, and moving it in and out.
#pragma once

#include "core/stable_file.h"
#include "torch/lazy/recipe.h"

namespace memkit::weights {

// A lazy CPU tensor whose storage is `nbytes` of the file.
at::Tensor tensor_in_file(std::shared_ptr<StableFile> file, int64_t offset, size_t nbytes, const Geometry& geometry);

class Backing {
 public:
  // Written weights go to `scratch` if they live on the host, and to pinned memory if on a device.
  Backing(c10::Stream upload, std::shared_ptr<StableFile> scratch) : upload_(upload), scratch_(std::move(scratch)) {}

  // Orders the next loads after all that is queued on `stream`, which may still read the memory that they overwrite.
  void load_after(c10::Stream stream) const;

  // Complete on return. May run on any thread.
  void load(const lazy::ValuePtr& value, const c10::Storage& into) const;

  // `slot` is the weight's place in the scratch file, if it has one.
  lazy::ValuePtr save(const c10::Storage& bytes, std::optional<int64_t>& slot);

 private:
  const c10::Stream upload_;
  const std::shared_ptr<StableFile> scratch_;
  int64_t scratch_size_ = 0;
};

}  // namespace memkit::weights

// Every copy between a device, the host and files. Each call starts one, and returns before it ends.
//
// Pinned memory is copied straight on a copy stream. Files and recipes are read and written on a background thread.
#pragma once

#include <deque>

#include "torch/lazy/recipe.h"
#include "torch/transfer/transfer.h"

namespace memkit::transfer {

// Bytes that are not on the device, and the copy that is still writing them, if any.
struct Stored {
  lazy::ValuePtr value;
  Transfer written{};
};

class Engine {
 public:
  // An accelerator's must have been started.
  static Engine& of(c10::Device device);
  static void start(c10::Stream upload, c10::Stream download);

  // Tensors, as `Tensor.to` copies them, autograd included. The caller orders its streams against the copy streams.

  // The result belongs to the upload stream. Whatever is not one block of pinned memory is gathered into one first.
  at::Tensor upload(const at::Tensor& tensor) const;
  void upload_into(const at::Tensor& target, const at::Tensor& tensor) const;
  // Into pinned memory.
  at::Tensor download(const at::Tensor& tensor) const;

  // Storages, under `locks::residency`. These start once `after` has ended.

  // With `urgent`, the caller has nothing else to do meanwhile.
  Transfer fetch(const Stored& from, const c10::Storage& into, Transfers after, bool urgent);
  // From an accelerator to pinned memory, which is that of `old` if nothing else can see it. From the CPU to a file.
  Stored store(const c10::Storage& bytes, Transfers after, const Stored& old);

  // Those whose host part is done.
  Transfer uploads_so_far() const { return Transfer::end_of(upload_); }

  // On the CPU, a large value in a scratch file needs no copy: its pages are mapped. The transfer reads them in.
  bool can_map(const lazy::Value& value) const;
  std::pair<c10::Storage, Transfer> map(const Stored& from, Transfers after, bool urgent);
  // Whether it could, once it has been stored.
  bool could_map(size_t nbytes) const;
  bool stores_on_disk();

  void set_scratch_folder(std::string folder);

 private:
  Engine(c10::Stream upload, c10::Stream download) : upload_(upload), download_(download) {}

  bool is_cpu() const { return upload_.device().is_cpu(); }
  at::Tensor as_one_pinned_block(const at::Tensor& tensor) const;
  Transfer copy(const c10::Storage& from, const c10::Storage& to, c10::Stream stream, const Transfers& after) const;
  Transfer stage_and_upload(const lazy::ValuePtr& value, const c10::Storage& into, const Transfers& after);
  std::shared_ptr<ScratchFile> scratch();

  const c10::Stream upload_, download_;
  std::deque<std::pair<Transfer, size_t>> staged_;  // The background thread's latest uploads, and their bytes.
  size_t staged_bytes_ = 0;
  std::string scratch_folder_;
  std::weak_ptr<ScratchFile> scratch_;  // It lives as long as its extents.
  uint64_t forks_at_scratch_ = 0;
};

}  // namespace memkit::transfer

// Every copy between a device, the host and files. Each call starts one, and returns before it ends.
//
// Pinned memory is copied straight on a copy stream. Files and recipes are read on one background thread, and
// files are written on another.
#pragma once

#include "torch/lazy/recipe.h"
#include "torch/part.h"
#include "torch/tiers/staging.h"

namespace memkit::tiers {

// Bytes that are not on the device, and the copy that is still writing them, if any.
struct Stored {
  lazy::ValuePtr value;
  Transfer written{};
  Transfer read{};  // The latest copy from them, which must end before their memory is used again.
};

class Engine {
 public:
  // An accelerator's must have been started.
  static Engine& of(c10::Device device);
  // For a dry run, whose tensors have no values. Its homes take no room, and it copies nothing.
  static Engine& pretending();
  static void start(c10::Stream upload, c10::Stream download);

  // Tensors, as `Tensor.to` copies them, autograd included. The caller orders its streams against the copy streams.

  // The result belongs to the upload stream. Whatever is not one block of pinned memory is gathered into one first.
  at::Tensor upload(const at::Tensor& tensor) const;
  void upload_into(const at::Tensor& target, const at::Tensor& tensor) const;
  // Into pinned memory.
  at::Tensor download(const at::Tensor& tensor) const;

  // Storages, under `locks::residency`. These start once `after` has ended, whether it has failed or not.

  // Fills `into` from the runs. With `urgent`, the caller has nothing else to do meanwhile.
  Transfer fetch(const Stored& from, const c10::Storage& into, Transfers after, bool urgent, const Runs& runs = {});
  // Replaces `home` by a new one, or reuses its pinned memory if nothing else can see that. This and `store_part`
  // return the copy that needs `bytes`. On the way from an accelerator to a file, that ends before the home is written.
  Transfer store(Stored& home, const c10::Storage& bytes, Transfers after, const std::string& folder);
  // For an accelerator, pinned memory while that keeps to its share. Otherwise a file, by default in the scratch
  // folder.
  Stored new_home(size_t nbytes, size_t misalignment, const std::string& folder);
  Transfer store_part(Stored& home, const Runs& runs, const c10::Storage& bytes, Transfers after);
  // Moves a home from pinned memory to a file. The memory is free once that has been written.
  void demote(Stored& home, const std::string& folder);

  // On the CPU, a large value in a scratch file needs no copy: its pages are mapped. The transfer reads them in.
  bool can_map(const Stored& home) const;
  std::pair<c10::Storage, Transfer> map(const Stored& from, bool urgent);
  // Any value in a scratch file. Its pages come as they are touched.
  static c10::Storage map_untouched(const Stored& from);
  // Whether it could, once it has been stored.
  bool could_map(size_t nbytes) const;
  static bool is_on_disk(const std::string& folder);
  // Pages of a file, which the system can take back. Few of them are in this process at any one time.
  static c10::Storage borrow_pages(size_t nbytes, size_t misalignment, const std::string& folder);

  // Null if that would be more than the share of pinned memory that homes may take.
  static c10::Storage pinned_within_share(size_t nbytes);
  static bool fits_in_pinned_share(size_t nbytes);

  static void set_scratch_folder(std::string folder);
  static void set_pinned_share(size_t nbytes);

 private:
  Engine(c10::Stream upload, c10::Stream download, bool pretends = false)
      : upload_(upload), download_(download), pretends_(pretends) {}

  bool is_cpu() const { return upload_.device().is_cpu(); }
  at::Tensor as_one_pinned_block(const at::Tensor& tensor) const;
  Transfer copy(const c10::Storage& from, size_t from_offset, const c10::Storage& to, size_t to_offset, size_t nbytes,
                const Transfers& after) const;
  Transfer stage_and_upload(const lazy::ValuePtr& value, const Runs& runs, const c10::Storage& into,
                            const Transfers& after);
  Transfer download_and_write(Stored& home, const Runs& runs, const c10::Storage& bytes, const Transfers& after);

  const c10::Stream upload_, download_;
  const bool pretends_;
  Staging for_reads_, for_writes_;
};

}  // namespace memkit::tiers

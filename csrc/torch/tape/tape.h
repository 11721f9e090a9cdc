// The record of one forward pass: its operators, and the contents of every storage that they touched.
//
// Autograd saves a slot in place of each tensor. The tape can therefore drop any value at any time, and make it again
// by running operators, never Python. It decides nothing: what to keep, and when to recompute, are given to it.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>

#include "torch/locks.h"
#include "torch/meter/meter.h"
#include "torch/ops/below_autograd.h"
#include "torch/pieces/head.h"
#include "torch/pool/account.h"
#include "torch/tape/saved_objects.h"
#include "torch/tiers/mover.h"
#include "torch/writes/snapshot.h"

namespace memkit::tape {

// A storage. Positions are indices of operators.
struct Buffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  size_t nbytes;
  int born = -1;      // Or -1 if it is not this pass's own: a weight, an input, or on another device.
  int released = -1;  // The first position at which the program no longer held it.
  int value = -1;     // What is in it now.
  int slots = 0;
  bool written = false;
  bool rewritten = false;  // After the forward pass.
  bool differentiable = false;
  bool is_left_to_pool = false;
  bool emptied = false;  // By its owner, who fills it again for the backward pass, as FSDP does.
  std::vector<c10::VariableVersion> counters{};
  int64_t versions = 0;  // Their sum, after the last write that the tape saw.
  std::unique_ptr<writes::Watch> watch{};
  bool exposed = false;       // Someone has its address, and may write at any time.
  c10::Storage as_written{};  // What its slots stand for, once the program may have written that.

  void add_counter(const at::Tensor& alias);
  int64_t count_versions() const;
  bool is_touched() const { return watch && watch->has_fired(); }
  // Whether the storage that the forward pass made is still there, as it was.
  bool is_intact() const { return !storage.expired() && count_versions() == versions && !rewritten && !is_touched(); }
  bool ours() const { return born >= 0; }
};

// The contents of a buffer between two writes.
struct Value : tiers::Buffer {
  int buffer;
  size_t nbytes;        // Of the buffer at the time. It may be resized later.
  int producer = -1;    // Or -1 if it cannot be made again.
  bool source = false;  // An operator that can run again reads it.
  bool blank = false;
  bool lost = false;  // Overwritten unseen, though it cannot be made again.
  bool used_in_forward = false;
  bool in_doubt = false;  // Perhaps overwritten. Only a digest can tell.
  Range read{};           // By the operators that can run again.
  std::optional<writes::Digest> latest_digest{};
  std::optional<writes::Snapshot> snapshot{};  // From before it was overwritten.

  bool fixed() const { return producer < 0; }
};

struct Op {
  Call call;
  bool repeatable = false;
  bool foreign_hooks = false;  // Someone else packed what its node saved.
  bool opaque = false;         // That, or its tensors are not all dense and on the tape's device.
  bool after_emptying = false;
  int64_t node = -1;                               // The sequence number of the latest autograd node.
  size_t structure = 0, shapes = 0, elements = 0;  // A hash without the sizes, a hash of them, and their sum.
  std::vector<int> results{};                      // For each tensor returned, its new value or -1.
  std::vector<Geometry> result_shapes{};
  int64_t workspace = 0;
  int64_t state_bytes = 0;  // Under `fit`, of its operands from outside the pass. They are part of the workspace.
  int64_t unexplained = 0;
  pieces::Needs in_pieces{};
  bool moved_out = false;  // Its result was whole until the forward pass ended.
  bool under_dispatch_mode = false;
  std::optional<writes::Digest> digest{};  // Then, of its first result.
};

// Stands for a saved tensor in one of our buffers.
struct SavedSlot {
  int buffer;
  int64_t node;
  bool fractional;
  bool alive = true;
};

struct Tape {
  // Under `fit` it has an account, and its values are that account's cells.
  Tape(c10::Device device, int64_t budget, std::string folder, std::shared_ptr<pool::Account> account);
  Tape(const Tape&) = delete;
  ~Tape();

  // The buffer of a dense tensor, if the tape has met it.
  Buffer* find(const at::Tensor& tensor);
  int add_buffer(const c10::Storage& storage, int born);
  int add_value(int buffer, int producer);

  void hold(int value, c10::Storage storage);
  void drop(int value);
  // Takes these buffers off the meter. The program holds them, and the pool moves them when it needs the room.
  void leave_to_pool(const std::vector<int>& buffers);
  // Start copying a resident value to pinned memory, and an offloaded one back.
  void offload(int value);
  void prefetch(int value);
  // Gives up on making the buffer's value again.
  void fix(Buffer& buffer);
  // Whether anything but the tape has the buffer's storage.
  bool program_holds(const Buffer& buffer) const;
  // Whether the value has been written over since the forward pass saw it.
  bool is_stale(int value) const;

  // From now on, a write to the buffer's storage that the recorder does not see is noticed.
  void watch(int buffer, const at::Tensor& alias);
  // Whether someone may have had its address since before the watch began.
  bool may_be_written_unseen(const Buffer& buffer) const { return device.is_cpu() || !buffer.ours(); }
  // Keeps a fixed value as it is now, for the operators that read it.
  void take_snapshot(Value& value);
  // Many of a GPU's kernels ask for a mutable address only to read. That makes a snapshot, and a small one stays on the
  // device. This is the most that those can take during the backward pass.
  int64_t room_for_snapshots() const;
  void take_digest(Operand& operand, bool may_have_changed);
  void take_digest(Op& op, const at::Tensor& first_result) const;
  // Raises if a digest on an accelerator has not matched. Waits for the device, if any was compared there.
  void check_digests();

  // Runs an operator again on `inputs`, one for each operand, and gives each value that it makes to `receive`.
  void run(int position, std::vector<c10::Storage> inputs, const std::function<void(int, c10::Storage)>& receive);
  // The value's bytes, made from whatever is held if need be. With `cache`, saved values met on the way are held.
  c10::Storage obtain(int value, bool cache = false);
  // What a slot of the buffer stands for. As in plain autograd, that shows what the program has written since.
  c10::Storage saved(int buffer);

  void take_library_workspace() const;

  const c10::Device device;
  const c10::Stream stream;
  const int64_t first_node;
  const int64_t budget;
  const std::shared_ptr<pool::Account> account;
  tiers::Mover mover;
  meter::Meter meter;
  std::vector<Buffer> buffers;
  std::vector<Value> values;
  std::vector<Op> ops;
  std::vector<SavedSlot> slots;
  SavedObjects saved_objects;
  std::unordered_map<const c10::StorageImpl*, int> buffer_of;
  int64_t held_bytes = 0;
  bool multiplies_matrices = false;
  std::function<bool(int value)> will_read;  // Whether an operator that reads it is yet to run again.
  std::vector<int> touched;                  // Buffers whose watches have fired in time.

 private:
  void before_write(int buffer);
  std::vector<at::Tensor> run_as_before(const Op& op, c10::ArrayRef<c10::Storage> inputs);
  void check_input(const Op& op, const Operand& operand, const c10::Storage& bytes);

  at::Tensor digests_differed_;
};

// The forward of a custom autograd Function, which is where foreign kernels and compiled code run.
inline bool in_custom_function() { return !c10::AutogradState::get_tls_state().get_fw_grad_mode(); }

c10::Storage copy_of(const c10::Storage& storage);

}  // namespace memkit::tape

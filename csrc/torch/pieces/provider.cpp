// A matrix as the provider of a lazy storage.
#include "torch/lazy/call.h"
#include "torch/locks.h"
#include "torch/ops/facts.h"
#include "torch/pieces/matrix.h"
#include "torch/pieces/proofs.h"
#include "torch/pool/lease.h"
#include "torch/pool/lock.h"
#include "torch/pool/scope.h"

namespace memkit::pieces {
namespace {

bool run_in_pieces(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  std::lock_guard lock(locks::residency);
  ops::InsideKernel inside;
  const auto arguments = ops::arguments_of(op, stack);
  auto results = consume(op, arguments);
  if (!results && !(results = follow(op, arguments))) return false;
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(*results, std::back_inserter(stack));
  return true;
}

class InPieces;
InPieces* provider_of(const at::Tensor& tensor);

class InPieces final : public lazy::Provider, public std::enable_shared_from_this<InPieces> {
 public:
  InPieces(MatrixPtr matrix, bool is_dry) : is_dry_(is_dry) { set(std::move(matrix)); }
  ~InPieces() override { set(nullptr); }

  void set(MatrixPtr next) {
    std::lock_guard lock(locks::residency);
    count(next, +1), count(matrix, -1);
    matrix = std::move(next);
  }

  // Whatever reads the bytes asks for them.
  void run(const lazy::Call&, c10::function_ref<void()> body) override { body(); }
  bool offloads() const override { return false; }

  void make_real(lazy::LazyStorage& storage) override {
    if (make_whole(storage)) storage.materialize();
  }

  void give_address(lazy::LazyStorage& storage, lazy::Asker asker) override {
    if (make_whole(storage)) storage.provider()->give_address(storage, asker);
  }

  // Returns whether the storage has become a cell. If there is no budget for that, it has its bytes for good.
  bool make_whole(lazy::LazyStorage& storage) {
    const auto keep_this_alive = shared_from_this();
    std::lock_guard lock(locks::residency);
    if (!matrix) return bool(storage.contents());
    ops::BareKernels bare;
    Pretending pretending(is_dry_);
    const auto charged = charge_its_account();
    const auto bytes = MatrixPtr(matrix)->compute_whole();
    const auto account = charged ? pool::Scope::current() : nullptr;
    const bool joins = account && !account->is_closed() && bytes.nbytes() == storage.nbytes();
    if (joins) {
      pool::Lock of_the_pool;
      account->adopt(storage, bytes);
    } else {
      storage.attach(std::move(bytes.mutable_data_ptr()));
      storage.keep_bytes();
    }
    set(nullptr);
    return joins;
  }

  bool takes_over(const lazy::Call& call) override {
    Pretending pretending(is_dry_);
    const auto charged = charge_its_account();
    const bool is_composite = call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    if (is_composite) return !call.autograd_is_watching() && run_in_pieces(call.op, call.stack);
    if (ops::facts_of(call.op).reads_only_shapes) return false;
    call.with_offloaded_operands([&] {
      call.run_with([&](const ops::Intercepted& below) {
        if (run_in_pieces(below.op, below.stack)) return;
        pool::Lease::Items cells;
        for (const auto& operand : call.operands) {
          if (auto* provider = provider_of(operand.tensor))
            provider->make_whole(*lazy::LazyStorage::of(operand.tensor));
          lazy::update_key(operand.tensor);
          cells.push_back({pool::cell_of(operand.tensor), operand.written});
        }
        const pool::Lease lease(cells);
        below.run();
      });
    });
    return true;
  }

  MatrixPtr matrix;

 private:
  const bool is_dry_;

  // The loss may be computed outside the model's call.
  std::optional<pool::Scope> charge_its_account() const {
    if (!matrix || matrix->sources.empty() || !matrix->sources[0]->account) return std::nullopt;
    return std::optional<pool::Scope>(std::in_place, matrix->sources[0]->account);
  }

  static void count(const MatrixPtr& matrix, int change) {
    if (matrix)
      for (const auto& logits : matrix->sources) logits->tensors += change;
  }
};

InPieces* provider_of(const at::Tensor& tensor) {
  const auto* storage = tensor.defined() ? lazy::LazyStorage::of(tensor) : nullptr;
  return storage ? dynamic_cast<InPieces*>(storage->provider().get()) : nullptr;
}

}  // namespace

MatrixPtr matrix_of(const at::Tensor& tensor) {
  auto* provider = provider_of(tensor);
  return provider ? provider->matrix : nullptr;
}

void set_matrix(const at::Tensor& tensor, MatrixPtr matrix) { provider_of(tensor)->set(std::move(matrix)); }

at::Tensor tensor_of(MatrixPtr matrix, const Geometry& geometry) {
  const auto device = matrix->device;
  return lazy::guarded_if_lazy(geometry.over(lazy::LazyStorage::provided_by(
      std::make_shared<InPieces>(std::move(matrix), Pretending::active), geometry.footprint().end, device, 0)));
}

}  // namespace memkit::pieces

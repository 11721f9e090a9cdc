// On the CPU, drawing a dropout mask takes as long as the product beside it, and the mask is as large as that product.
// So it is recorded as two operators: one draws bits, and the other spreads them out. A plan can keep the bits.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstring>
#include <map>

#include "torch/pool/lease.h"
#include "torch/tape/recorder.h"

namespace memkit::tape {
namespace {

constexpr int64_t kSmallestPackedMask = 1 << 14;

at::Tensor draw_bits(int64_t count, double p, std::optional<at::Generator> generator) {
  const int64_t nbytes = (count + 7) / 8;
  const auto mask = at::empty({8 * nbytes}, c10::kByte), bits = at::empty({nbytes}, c10::kByte);
  mask.narrow(0, count, 8 * nbytes - count).zero_();
  mask.narrow(0, 0, count).bernoulli_(p, std::move(generator));
  const auto* from = mask.const_data_ptr<uint8_t>();
  auto* to = bits.mutable_data_ptr<uint8_t>();
  for (int64_t i = 0; i < nbytes; ++i) {
    uint64_t eight;
    std::memcpy(&eight, from + 8 * i, 8);
    to[i] = (eight * 0x0102040810204080) >> 56;  // Gathers the lowest bit of each byte.
  }
  return bits;
}

template <size_t kItemsize>
void spread(const uint8_t* bits, char* out, int64_t count, const void* one) {
  char patterns[256][8 * kItemsize] = {};
  for (int byte = 0; byte < 256; ++byte)
    for (int bit = 0; bit < 8; ++bit)
      if (byte >> bit & 1) std::memcpy(patterns[byte] + bit * kItemsize, one, kItemsize);
  for (int64_t i = 0; i < count / 8; ++i) std::memcpy(out + i * 8 * kItemsize, patterns[bits[i]], 8 * kItemsize);
  if (count % 8) std::memcpy(out + count / 8 * 8 * kItemsize, patterns[bits[count / 8]], count % 8 * kItemsize);
}

at::Tensor& spread_bits(const at::Tensor& bits, at::Tensor& out) {
  TORCH_CHECK(out.is_contiguous() && bits.is_contiguous() && bits.numel() == (out.numel() + 7) / 8 &&
              out.itemsize() <= 8);
  const pool::Lease lease({{pool::cell_of(bits)}, {pool::cell_of(out), /*writes=*/true}});
  const auto one = at::empty({1}, out.options()).fill_(1);
  const auto kernel = out.itemsize() == 1   ? spread<1>
                      : out.itemsize() == 2 ? spread<2>
                      : out.itemsize() == 4 ? spread<4>
                                            : spread<8>;
  kernel(bits.const_data_ptr<uint8_t>(), static_cast<char*>(out.mutable_data_ptr()), out.numel(), one.const_data_ptr());
  return out;
}

// Whether the installed kernel draws the same for that type as for bytes. Needs `locks::residency`.
bool draws_alike(c10::ScalarType dtype) {
  static auto& known = *new std::map<c10::ScalarType, bool>;
  if (const auto found = known.find(dtype); found != known.end()) return found->second;
  ops::BareKernels bare;
  constexpr int64_t kCount = 1003;
  auto ours = at::detail::createCPUGenerator(1), torchs = at::detail::createCPUGenerator(1);
  auto mask = at::empty({kCount}, dtype);
  bool alike = true;
  for (int round = 0; round < 2; ++round)
    alike &= spread_bits(draw_bits(kCount, 0.7, ours), mask).equal(at::empty({kCount}, dtype).bernoulli_(0.7, torchs));
  return known[dtype] = alike;
}

}  // namespace

bool Recorder::draw_as_bits(const ops::Intercepted& call) {
  const auto& name = call.op.operator_name();
  if (name.name != "aten::bernoulli_" || name.overload_name != "float") return false;
  const auto given = ops::arguments_of(call.op, call.stack);
  const auto mask = given[0].toTensor();
  const double p = given[1].toDouble();
  // Torch's own checkpointing must meet the same operators when it runs a function again.
  if (!mask.is_cpu() || !tape_.device.is_cpu() || !ops::is_ordinary(mask.key_set()) || !is_dense(mask) ||
      !mask.is_contiguous() || !mask.is_floating_point() || mask.itemsize() < 2 || mask.numel() < kSmallestPackedMask ||
      !(p >= 0 && p <= 1) || has_foreign_hooks() || tape_.mover.is_dry())
    return false;
  if (std::lock_guard lock(locks::residency); !draws_alike(mask.scalar_type())) return false;

  static const auto operators = [] {
    auto* library = new torch::Library(torch::Library::FRAGMENT, "memkit", std::nullopt, __FILE__, __LINE__);
    const auto any_device = c10::DispatchKey::CompositeExplicitAutograd;
    library->def("draw_bits(int count, float p, Generator? generator) -> Tensor");
    library->def("spread_bits(Tensor bits, *, Tensor(a!) out) -> Tensor(a!)");
    library->impl("draw_bits", torch::dispatch(any_device, &draw_bits));
    library->impl("spread_bits", torch::dispatch(any_device, &spread_bits));
    auto& dispatcher = c10::Dispatcher::singleton();
    return std::pair(dispatcher.findSchemaOrThrow("memkit::draw_bits", ""),
                     dispatcher.findSchemaOrThrow("memkit::spread_bits", ""));
  }();
  const auto keys = c10::DispatchKeySet({ops::kTapeKey, c10::DispatchKey::CPU});
  c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  torch::jit::Stack stack{mask.numel(), p, given[2]};
  intercept({operators.first, keys, stack, false});
  stack.emplace_back(mask);
  intercept({operators.second, keys, stack, false});
  torch::jit::drop(call.stack, given.size());
  call.stack.emplace_back(mask);
  return true;
}

}  // namespace memkit::tape

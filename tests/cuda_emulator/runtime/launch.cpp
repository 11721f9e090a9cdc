// Kernel launches. `torch.cuda._sleep` stalls its stream for one nanosecond a cycle, and any other launch fails.
#include <chrono>
#include <cstring>
#include <map>
#include <thread>

#include "runtime.h"

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} launch;

static std::map<const void*, const char*>& kernel_names() {
  static auto& names = *new std::map<const void*, const char*>;
  return names;
}

extern "C" {

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, void*, void*, void*, void*, int*) {
  kernel_names()[stub] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return launch = {grid, block, shared, stream}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  return *grid = launch.grid, *block = launch.block, *shared = launch.shared, *stream = launch.stream, cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }
cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  auto found = kernel_names().find(stub);
  if (found == kernel_names().end() || !strstr(found->second, "spin_kernel")) return fail(cudaErrorNotSupported);
  auto stall = [](void* cycles) { std::this_thread::sleep_for(std::chrono::nanoseconds(intptr_t(cycles))); };
  return cudaLaunchHostFunc(stream, stall, *static_cast<void**>(arguments[0]));
}
cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

}  // extern "C"

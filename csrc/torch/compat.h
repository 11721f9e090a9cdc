// The differences between torch versions, and what torch keeps private.
#pragma once

#include <ATen/core/TensorBase.h>
#include <Python.h>
#include <torch/headeronly/version.h>

#define MEMKIT_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR > major || (TORCH_VERSION_MAJOR == major && TORCH_VERSION_MINOR >= minor))

namespace memkit::compat {

// Defines `name(object)`, a reference to a private member. An explicit instantiation may name one, which makes this
// the one defined way to reach it; if torch changes the member, the build fails.
#define MEMKIT_EXPOSE(name, Type, Class, member)                 \
  inline Type& name(Class&);                                     \
  template <Type Class::* kMember>                               \
  struct Expose_##name {                                         \
    friend Type& name(Class& object) { return object.*kMember; } \
  };                                                             \
  template struct Expose_##name<&Class::member>

// Torch can set a tensor's autograd state, but not hand it over.
MEMKIT_EXPOSE(autograd_meta, std::unique_ptr<c10::AutogradMetaInterface>, c10::TensorImpl, autograd_meta_);
#if !MEMKIT_TORCH_AT_LEAST(2, 13)
MEMKIT_EXPOSE(throws_on_access, bool, c10::StorageImpl, throw_on_immutable_data_ptr_);
#endif

// Undoes `release_data_and_set_meta_custom_data_ptr_error_msg_`.
inline void allow_access(c10::StorageImpl& storage) {
#if MEMKIT_TORCH_AT_LEAST(2, 13)
  storage.clear_data_ptr_access_error_msg_();
#else
  throws_on_access(storage) = false;
#endif
}

// The tensors and other references that have the storage, this one included. Its Python object does not count: torch
// keeps that alive, and with it one reference, for as long as there is another.
inline size_t count_owners(const c10::Storage& storage) {
  return storage.use_count() - bool(storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj());
}
inline bool has_other_owners(const c10::Storage& storage) { return count_owners(storage) > 1; }

// A tensor or a storage and its Python object keep each other alive, with one reference each way.
inline bool is_referred_to_by_python(const auto& impl) {
  const PyObject* object = impl.pyobj_slot()->load_pyobj();
  return object && Py_REFCNT(object) > 1;
}

inline bool has_no_other_owner(const at::TensorBase& tensor) {
  const auto& impl = *tensor.unsafeGetTensorImpl();
  return tensor.use_count() == 1u + bool(impl.pyobj_slot()->load_pyobj()) && !is_referred_to_by_python(impl);
}

// Silences torch's warnings on this thread.
class WithoutWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace memkit::compat

// Gives small integer and bool tensors their values in timing mode, since programs branch on them.
//
// `generate` counts its tokens in one, and would never end on zeros. An op whose tensors are all of this kind
// is repeated on the CPU, on host copies. A tensor that any other op has made or written counts as zeros.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace card {

// The host copy of each CUDA storage that has values.
class HostCopies {
 public:
  static HostCopies& all() {
    static auto* copies = new HostCopies();
    return *copies;
  }

  at::Tensor of(const at::Tensor& tensor) {
    auto copy = at::detail::make_tensor<c10::TensorImpl>(of(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return copy;
  }

  void forget(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().has_storage()) return;
    std::lock_guard<std::mutex> held(mutex_);
    entries_.erase(value.toTensor().storage().unsafeGetStorageImpl());
  }

 private:
  // The weak pointer keeps the key's address from being used again.
  struct Entry { c10::weak_intrusive_ptr<c10::StorageImpl> original; c10::Storage copy; };

  c10::Storage of(const c10::Storage& storage) {
    std::lock_guard<std::mutex> held(mutex_);
    auto found = entries_.find(storage.unsafeGetStorageImpl());
    if (found != entries_.end() && found->second.copy.nbytes() == storage.nbytes()) return found->second.copy;
    if (entries_.size() > next_sweep_) {
      std::erase_if(entries_, [](auto& entry) { return entry.second.original.expired(); });
      next_sweep_ = 2 * entries_.size() + 64;
    }
    c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(), c10::GetCPUAllocator());
    if (copy.nbytes()) memset(copy.mutable_data(), 0, copy.nbytes());
    entries_.insert_or_assign(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl(), copy});
    return copy;
  }

  std::mutex mutex_;
  std::unordered_map<c10::StorageImpl*, Entry> entries_;
  size_t next_sweep_ = 0;
};

// Lives as long as one call of an op. The ops inside that call are left alone.
class SmallIntegerOp {
 public:
  SmallIntegerOp(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, bool is_on) : op_(op) {
    if (depth_++ || !is_on) return;
    auto is_tensor = [](const c10::IValue& value) { return value.isTensor() || value.isTensorList(); };
    if (std::ranges::any_of(arguments, is_tensor) && std::ranges::all_of(arguments, is_small) &&
        !op.hasTag(at::Tag::nondeterministic_seeded)) {
      arguments_ = arguments.vec();
      return;
    }
    for (size_t index = 0; index < arguments.size(); index++) {
      const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
      if (alias && alias->isWrite()) HostCopies::all().forget(arguments[index]);
    }
  }

  ~SmallIntegerOp() { depth_--; }

  // For after the CUDA kernel, whose results end the stack. Whether the op is one of these.
  bool compute(c10::Stack& stack) {
    if (arguments_.empty() || !std::ranges::all_of(arguments_, is_small)) return false;
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (c10::IValue& argument : arguments_) argument = on_the_host(argument);
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments_);
    } catch (const std::exception&) {
      // The zeros of a tensor with no values need not be valid, as for a divisor.
      return true;
    }
    for (size_t index = 0; index < arguments_.size(); index++) {
      c10::IValue &result = stack[stack.size() - arguments_.size() + index], &value = arguments_[index];
      if (!result.isTensor()) {
        if (value.isScalar()) result = value;
      } else if (result.toTensor().is_cuda() && is_small(result) && !is_part_of_a_large_one(result.toTensor()) &&
                 result.toTensor().sizes() == value.toTensor().sizes()) {
        HostCopies::all().of(result.toTensor()).copy_(value.toTensor());
      }
    }
    return true;
  }

 private:
  static constexpr size_t MOST_BYTES = 1024;

  static bool is_small(const c10::IValue& value) {
    if (value.isList()) return std::ranges::all_of(value.toListRef(), is_small);
    if (!value.isTensor()) return true;
    const at::Tensor& tensor = value.toTensor();
    return tensor.has_storage() && tensor.numel() * tensor.itemsize() <= MOST_BYTES &&
           c10::isIntegralType(tensor.scalar_type(), true) && (tensor.is_cuda() || !is_part_of_a_large_one(tensor));
  }

  static bool is_part_of_a_large_one(const at::Tensor& tensor) { return tensor.storage().nbytes() > MOST_BYTES; }

  static c10::IValue on_the_host(const c10::IValue& value) {
    if (value.isTensor() && is_part_of_a_large_one(value.toTensor())) {
      at::Tensor zeros = at::detail::empty_cpu(value.toTensor().sizes(), value.toTensor().scalar_type());
      if (zeros.nbytes()) memset(zeros.mutable_data_ptr(), 0, zeros.nbytes());
      return zeros;
    }
    if (value.isTensor()) return value.toTensor().is_cuda() ? HostCopies::all().of(value.toTensor()) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList members(value.toList().elementType());
    for (const c10::IValue& member : value.toListRef()) members.push_back(on_the_host(member));
    return members;
  }

  static inline thread_local int depth_ = 0;
  const c10::OperatorHandle& op_;
  c10::Stack arguments_;
};

}  // namespace card

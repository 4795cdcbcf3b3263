#include "python/native/ops/tensor_call.h"

#include <string>

#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace katydid::python {
namespace {

namespace nb = nanobind;
using cuda::library::Argument;
using cuda::library::Element;

[[noreturn]] void refuse_object(const char* name, const char* wanted, nb::handle value) {
  reject(name, "`{}` must be {}; it is of type {}", name, wanted, nb::inst_name(value).c_str());
}

const Exchange* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (exchange != nullptr && exchange->version.major != DLPACK_MAJOR_VERSION) exchange = exchange->older;
  return exchange;
}

// The GIL guards the list, whose types are kept so that no other takes their address.
const Exchange* exchange_of(nb::handle tensor) {
  constexpr size_t kMostKnown = 16;
  static std::vector<std::pair<PyObject*, const Exchange*>> known;
  const nb::handle type = tensor.type();
  for (const auto& [object, exchange] : known) {
    if (object == type.ptr()) return exchange;
  }
  const Exchange* exchange = find_exchange(type);
  if (known.size() < kMostKnown) known.emplace_back(type.inc_ref().ptr(), exchange);
  return exchange;
}

Element element_of(DLDataType type) {
  const auto is = [&](uint8_t code, uint8_t bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLBfloat, 16)) return Element::kBFloat16;
  if (is(kDLFloat, 32)) return Element::kFloat32;
  if (is(kDLFloat, 16)) return Element::kFloat16;
  if (is(kFloat8Code, 8)) return Element::kFloat8;
  if (is(kDLInt, 32)) return Element::kInt32;
  if (is(kDLInt, 64)) return Element::kInt64;
  return is(kDLUInt, 8) ? Element::kByte : Element::kOther;
}

Argument argument_of(const char* name, const DLTensor& tensor) {
  if (tensor.ndim > Argument::kMostDimensions)
    reject(name, "`{}` must have at most {} dimensions; it has {}", name, Argument::kMostDimensions,
           tensor.ndim);
  Argument argument{name, true, static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                    element_of(tensor.dtype), tensor.ndim};
  int64_t following = 1;
  for (int32_t dimension = tensor.ndim - 1; dimension >= 0; --dimension) {
    const int64_t size = tensor.shape[dimension];
    if (size > INT32_MAX) reject(name, "`{}` must have sizes under 2^31; it has one of {}", name, size);
    argument.shape[dimension] = static_cast<int32_t>(size);
    argument.strides[dimension] =
        tensor.strides != nullptr && size > 1 ? tensor.strides[dimension] : following;
    following = argument.strides[dimension] * size;
  }
  return argument;
}

void expect_gpu(const char* name, int device_type) {
  if (device_type == kDLCUDA) return;
  const char* where =
      device_type == kDLCPU || device_type == kDLCUDAHost ? "the CPU" : "another kind of device";
  const std::optional<std::string> obstacle = cuda_obstacle();
  reject(name, "`{}` must be on a CUDA GPU; it is on {}{}", name, where,
         obstacle ? ". Katydid cannot use a GPU here: " + *obstacle : "");
}

}  // namespace

double real_number(const char* name, nb::handle value) {
  double number = 0;
  // A tensor would let itself be read as a number, by waiting for the GPU.
  if (!nb::try_cast(value, number, /*convert=*/false) &&
      (nb::hasattr(value.type(), "__dlpack__") || !nb::try_cast(value, number)))
    refuse_object(name, "a number", value);
  return number;
}

int64_t whole_number(const char* name, nb::handle value) {
  int64_t number = 0;
  if (!nb::try_cast(value, number, /*convert=*/false) &&
      (nb::hasattr(value.type(), "__dlpack__") || !nb::try_cast(value, number)))
    refuse_object(name, "a whole number", value);
  return number;
}

void TensorCall::Release::operator()(DLManagedTensorVersioned* tensor) const {
  if (tensor->deleter != nullptr) tensor->deleter(tensor);
}

TensorCall::TensorCall(nb::handle stream, nb::handle workspace) : workspace_object_(workspace) {
  if (!stream.is_none()) stream_ = reinterpret_cast<void*>(whole_number("stream", stream));
}

Argument TensorCall::optional(const char* name, nb::handle tensor) {
  return tensor.is_none() ? Argument{name} : input(name, tensor);
}

cuda::library::Operand TensorCall::operand(const char* name, const char* scales_name, nb::handle value,
                                           bool written) {
  if (!nb::isinstance<nb::tuple>(value)) return {read(name, value, written), {scales_name}};
  const auto pair = nb::borrow<nb::tuple>(value);
  if (pair.size() != 2)
    reject(name, "`{}` must be a pair of values and scales; it has {} parts", name, pair.size());
  return {read(name, pair[0], written), read(scales_name, pair[1], written)};
}

cuda::library::Setting TensorCall::setting(const char* name, nb::handle value) {
  const bool plain = PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr());
  if (!plain && (exchange_of(value) != nullptr || nb::hasattr(value, "__dlpack__")))
    return {input(name, value)};
  return {{name}, real_number(name, value)};
}

Argument TensorCall::read(const char* name, nb::handle tensor, bool written) {
  const Exchange* exchange = exchange_of(tensor);
  DLTensor view{.device = {kDLCPU, 0}};
  if (exchange != nullptr && exchange->view_tensor != nullptr) {
    if (exchange->view_tensor(tensor.ptr(), &view) != 0) {
      const nb::python_error error;
      reject(name, "`{}` cannot be read through DLPack: {}", name, nb::str(error.value()).c_str());
    }
    place(name, view.device, exchange);
  } else {
    if (!nb::hasattr(tensor, "__dlpack__")) refuse_object(name, "a tensor that has __dlpack__", tensor);
    const nb::object device = tensor.attr("__dlpack_device__")();
    const int type = nb::cast<int>(nb::int_(nb::object(device[0])));
    expect_gpu(name, type);
    place(name, {kDLCUDA, nb::cast<int32_t>(device[1])}, exchange);
    view = view_through_capsule(name, tensor, written);
  }
  return argument_of(name, view);
}

// The capsule is left unclaimed, and so lets the tensor go when it is dropped.
DLTensor TensorCall::view_through_capsule(const char* name, nb::handle tensor, bool written) {
  // In this protocol 1 stands for the default stream.
  const intptr_t number = stream() == nullptr ? 1 : reinterpret_cast<intptr_t>(stream());
  const nb::object method = tensor.attr("__dlpack__");
  try {
    try {
      capsules_.push_back(method(nb::arg("stream") = number, nb::arg("max_version") = nb::make_tuple(1, 1)));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      capsules_.push_back(method(nb::arg("stream") = number));
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    reject(name, "`{}` cannot be read through DLPack: {}", name, nb::str(error.value()).c_str());
  }
  PyObject* capsule = capsules_.back().ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0)
    return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
  constexpr const char* kVersioned = "dltensor_versioned";
  const auto* managed =
      PyCapsule_IsValid(capsule, kVersioned) != 0
          ? static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, kVersioned))
          : nullptr;
  if (managed == nullptr || managed->version.major != DLPACK_MAJOR_VERSION)
    reject(name, "`{}` must give a capsule of DLPack 1 or earlier", name);
  if (written && (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0)
    reject(name, "`{}` must be writable", name);
  return managed->dl_tensor;
}

void TensorCall::place(const char* name, DLDevice device, const Exchange* exchange) {
  expect_gpu(name, device.device_type);
  if (first_name_ != nullptr) {
    if (device.device_id == device_) return;
    reject(name, "`{}` must be on GPU {}, as `{}` is; it is on GPU {}", name, device_, first_name_,
           device.device_id);
  }
  first_name_ = name;
  device_ = device.device_id;
  void* current = nullptr;
  if (exchange != nullptr && exchange->current_stream(kDLCUDA, device_, &current) != 0)
    throw nb::python_error();
  if (exchange == nullptr && !stream_)
    reject("stream", "`stream` must be given, since the type of `{}` does not tell its current one", name);
  if (!stream_) stream_ = current;
  if (*stream_ == current) lender_ = exchange;
}

void TensorCall::read_workspace() {
  if (workspace_object_.is_none()) return;
  workspace_ = output("workspace", workspace_object_);
  workspace_.expect_type({Element::kByte});
  workspace_.expect_dense();
}

// Borrowed memory goes back before the kernels have run, as any temporary tensor does. Its framework lends it
// again only to later work on the same stream, and within a graph only to that graph's.
void* TensorCall::workspace(size_t bytes) {
  auto size = static_cast<int64_t>(bytes);
  if (workspace_.given) {
    if (workspace_.elements() < size)
      workspace_.refuse(formatted("have at least {} bytes for this call", bytes));
    return workspace_.data;
  }
  if (lender_ == nullptr) {
    reject("workspace",
           "`workspace` must be given, with at least {} bytes, since `{}` cannot lend memory for this stream",
           bytes, first_name_);
  }
  DLTensor like{.device = {kDLCUDA, device_}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  DLManagedTensorVersioned* lent = nullptr;
  std::string complaint;
  const auto complain = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  if (lender_->allocate(&like, &lent, &complaint, complain) != 0)
    fail("no workspace of {} could be had: {}", formatted_bytes(bytes), complaint);
  borrowed_.reset(lent);
  return static_cast<std::byte*>(lent->dl_tensor.data) + lent->dl_tensor.byte_offset;
}

}  // namespace katydid::python

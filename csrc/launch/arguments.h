// Reads the packed arguments of an FFI call, and turns errors into the FFI's own. Only TVM-FFI's
// C interface is used, since that is what stays stable between its releases.
#pragma once

#include <tvm/ffi/c_api.h>

#include <exception>

#include "launch/tensor.h"

namespace normfuse {

class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : next_(values), end_(values + count) {}

  int remaining() const { return static_cast<int>(end_ - next_); }

  void expect_count(const char* function, int fewest, int most) const {
    if (remaining() >= fewest && remaining() <= most) return;
    raise(kTypeError, function, " takes ", fewest, fewest == most ? "" : text(" to ", most),
          " arguments, not ", remaining());
  }

  Tensor optional_tensor(Name name) {
    const TVMFFIAny& value = *next_++;
    if (value.type_index == kTVMFFINone) return Tensor(name);
    if (value.type_index == kTVMFFITensor && value.v_obj)
      return {name, *TVMFFITensorGetDLTensorPtr(value.v_obj)};
    if (value.type_index == kTVMFFIDLTensorPtr && value.v_ptr)
      return {name, *static_cast<const DLTensor*>(value.v_ptr)};
    raise(kTypeError, name, " must be a tensor");
  }

  Tensor tensor(Name name) {
    Tensor given = optional_tensor(name);
    given.expect_given();
    return given;
  }

  double number(Name name) {
    const TVMFFIAny& value = *next_++;
    if (value.type_index == kTVMFFIFloat) return value.v_float64;
    if (value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool)
      return static_cast<double>(value.v_int64);
    raise(kTypeError, name, " must be a number");
  }

  int64_t integer(Name name, int64_t least, int64_t most) {
    const TVMFFIAny& value = *next_++;
    if (value.type_index != kTVMFFIInt && value.type_index != kTVMFFIBool)
      raise(kTypeError, name, " must be an integer");
    if (value.v_int64 < least || value.v_int64 > most) {
      raise(kValueError, name, " is ", value.v_int64, ", but must be from ", least, " to ", most);
    }
    return value.v_int64;
  }

  DLDataType dtype(Name name) {
    const TVMFFIAny& value = *next_++;
    if (value.type_index != kTVMFFIDataType) raise(kTypeError, name, " must be a dtype");
    return value.v_dtype;
  }

  DLDevice device(Name name) {
    const TVMFFIAny& value = *next_++;
    if (value.type_index != kTVMFFIDevice) raise(kTypeError, name, " must be a device");
    return value.v_device;
  }

 private:
  const TVMFFIAny *next_, *end_;
};

inline void set_result(TVMFFIAny* result, int64_t value) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = value;
}

inline void set_result(TVMFFIAny* result, const std::string& value) {
  const TVMFFIByteArray bytes = {value.data(), value.size()};
  if (TVMFFIStringFromByteArray(&bytes, result)) raise(kRuntimeError, "cannot allocate a string");
}

template <class Body>
int guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message.c_str());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr(kRuntimeError, error.what());
  }
  return -1;
}

// Defines an exported function whose body sees `arguments` and `result`. TVM-FFI looks up its
// first name, and C++ hosts link to its second.
#define NORMFUSE_EXPORT(name, fewest, most)                                                      \
  static void export_##name(Arguments& arguments, TVMFFIAny* result);                            \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_##name(                        \
      void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {                        \
    return guarded([&] {                                                                         \
      Arguments arguments(values, count);                                                        \
      arguments.expect_count(#name, fewest, most);                                               \
      export_##name(arguments, result);                                                          \
    });                                                                                          \
  }                                                                                              \
  extern "C" [[gnu::visibility("default"), gnu::alias("__tvm_ffi_" #name)]] int normfuse_##name( \
      void*, const TVMFFIAny*, int32_t, TVMFFIAny*);                                             \
  static void export_##name([[maybe_unused]] Arguments& arguments,                               \
                            [[maybe_unused]] TVMFFIAny* result)

}  // namespace normfuse

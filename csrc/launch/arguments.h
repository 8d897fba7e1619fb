// Reads the packed arguments of an FFI call, and turns errors into the FFI's own. Only TVM-FFI's
// C interface is used, since that is what stays stable between its releases.
#pragma once

#include <tvm/ffi/c_api.h>

#include <exception>
#include <optional>
#include <string_view>

#include "launch/tensor.h"

namespace normfuse {

// The names that a function takes in its tail, with a space between them.
struct Tail {
  const char *function, *names;
};
extern const Tail kTails[];  // ends with nulls

// Positional arguments, and then the named tail: pairs of a string and a value.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count)
      : next_(values), end_(values + count), tail_end_(end_) {}

  // Of the positional ones.
  int remaining() const { return static_cast<int>(end_ - next_); }
  bool has_tail() const { return end_ != tail_end_; }

  // Checks the count of positional arguments, and the names in the tail. `label` is the function's
  // name in errors.
  void expect_signature(const char* function, const char* label, int fewest, int most) {
    if (remaining() != fewest) split(function, label, fewest, most);
  }

  // The one argument of that name, or nothing if it is left out or None.
  std::optional<Arguments> named(Name name) const {
    return initials_ & initials_of(name.stem) ? find(name) : std::nullopt;
  }

  std::string_view string(Name name);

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
  void split(const char* function, const char* label, int fewest, int most);
  std::optional<Arguments> find(Name name) const;

  // A bit for a name's first two letters. A call asks for dozens of names, and is given few.
  static uint64_t initials_of(const char* name) {
    return uint64_t{1} << (5u * name[0] + name[1]) % 64;
  }

  const TVMFFIAny *next_, *end_, *tail_end_;
  uint64_t initials_ = 0;  // of the names in the tail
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
      arguments.expect_signature(#name, #name, fewest, most);                                    \
      export_##name(arguments, result);                                                          \
    });                                                                                          \
  }                                                                                              \
  extern "C" [[gnu::visibility("default"), gnu::alias("__tvm_ffi_" #name)]] int normfuse_##name( \
      void*, const TVMFFIAny*, int32_t, TVMFFIAny*);                                             \
  static void export_##name([[maybe_unused]] Arguments& arguments,                               \
                            [[maybe_unused]] TVMFFIAny* result)

}  // namespace normfuse

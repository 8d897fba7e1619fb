#include "launch/arguments.h"

#include <algorithm>

namespace normfuse {
namespace {

bool is_string(const TVMFFIAny& value) {
  return value.type_index == kTVMFFIRawStr || value.type_index == kTVMFFISmallStr ||
         value.type_index == kTVMFFIStr;
}

std::string_view name_at(const TVMFFIAny* value) {
  return Arguments(value, 1).string({"a name in the tail"});
}

const char* names_of(std::string_view function) {
  for (const Tail* tail = kTails; tail->function; ++tail) {
    if (function == tail->function) return tail->names;
  }
  raise(kValueError, "there is no function '", function, "'");
}

bool lists(std::string_view names, std::string_view name) {
  if (name.empty() || name.find(' ') != name.npos) return false;
  for (size_t at = names.find(name); at != names.npos; at = names.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' '))
      return true;
  }
  return false;
}

}  // namespace

std::string_view Arguments::string(Name name) {
  const TVMFFIAny& value = *next_++;
  if (value.type_index == kTVMFFIRawStr && value.v_c_str) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr && value.small_str_len < sizeof value.v_bytes)
    return {value.v_bytes, value.small_str_len};
  if (value.type_index != kTVMFFIStr || !value.v_obj) raise(kTypeError, name, " must be a string");
  const TVMFFIByteArray& bytes = *TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return {bytes.data, bytes.size};
}

void Arguments::split(const char* function, const char* label, int fewest, int most) {
  // The tail starts at the first string that no fixed argument accounts for.
  if (remaining() > fewest) end_ = std::find_if(next_ + fewest, tail_end_, is_string);
  if (remaining() < fewest || remaining() > most) {
    raise(kTypeError, label, " takes ", fewest, fewest == most ? "" : text(" to ", most),
          " arguments, not ", remaining());
  }
  if (!has_tail()) return;
  const std::string_view names = names_of(function);
  for (const TVMFFIAny* pair = end_; pair != tail_end_; pair += 2) {
    const std::string_view name = name_at(pair);
    if (!lists(names, name)) {
      raise(kTypeError, label, " takes no argument named '", name, "'; it takes ",
            names.empty() ? "none by name" : names);
    }
    if (pair + 1 == tail_end_) raise(kTypeError, "the name '", name, "' has no value after it");
    for (const TVMFFIAny* earlier = end_; earlier != pair; earlier += 2) {
      if (name_at(earlier) == name) raise(kTypeError, "'", name, "' is given twice");
    }
    initials_ |= initials_of(name.data());
  }
}

std::optional<Arguments> Arguments::find(Name name) const {
  const std::string_view stem = name.stem;
  for (const TVMFFIAny* pair = end_; pair != tail_end_; pair += 2) {
    const std::string_view given = name_at(pair);
    const bool matches =
        given.substr(0, stem.size()) == stem && given.substr(stem.size()) == name.suffix;
    if (matches && pair[1].type_index != kTVMFFINone) return Arguments(pair + 1, 1);
  }
  return {};
}

NORMFUSE_EXPORT(named_arguments, 1, 1) {
  set_result(result, names_of(arguments.string({"function"})));
}

}  // namespace normfuse

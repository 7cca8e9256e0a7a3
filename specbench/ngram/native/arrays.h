// XLA's buffers as arrays. Their shapes are checked here, and no value in them is trusted as an index.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

constexpr int32_t kNoToken = -1;
constexpr int64_t kAny = -1;  // a dimension of any size

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline bool is_power_of_two(int64_t size) { return size > 0 && size <= 1 << 30 && (size & (size - 1)) == 0; }

template <class T>
struct Array {
  T* data = nullptr;
  int64_t shape[4] = {1, 1, 1, 1}, row_size = 1;

  T* row(int64_t number) const { return data + number * row_size; }
};
using Ints = Array<int32_t>;
using Reals = Array<float>;

// Hands out a call's arguments, or its results, in turn.
template <class Remaining>
class Buffers {
 public:
  explicit Buffers(Remaining all, size_t skipped = 0) : all_(all), taken_(skipped) {}
  Ints ints(std::initializer_list<int64_t> shape) { return next<int32_t>(ffi::S32, shape); }
  Reals reals(std::initializer_list<int64_t> shape) { return next<float>(ffi::F32, shape); }

 private:
  static ffi::AnyBuffer opened(ffi::AnyBuffer argument) { return argument; }
  static ffi::AnyBuffer opened(ffi::Result<ffi::AnyBuffer> result) { return *result; }

  template <class T>
  Array<T> next(ffi::DataType type, std::initializer_list<int64_t> shape) {
    auto found = all_.template get<ffi::AnyBuffer>(taken_++);
    require(found.has_value(), "an array is missing");
    ffi::AnyBuffer buffer = opened(*found);
    require(buffer.element_type() == type && buffer.dimensions().size() == shape.size(), "an array has the wrong type");
    Array<T> array{static_cast<T*>(buffer.untyped_data())};
    for (size_t axis = 0; axis < shape.size(); axis++) {
      array.shape[axis] = buffer.dimensions()[axis];
      if (axis > 0) array.row_size *= array.shape[axis];
      require(shape.begin()[axis] == kAny || shape.begin()[axis] == array.shape[axis], "an array has the wrong shape");
    }
    return array;
  }

  Remaining all_;
  size_t taken_;
};
using Arguments = Buffers<ffi::RemainingArgs>;
using Results = Buffers<ffi::RemainingRets>;

// An exception must not pass through XLA.
template <class Work>
ffi::Error guarded(Work work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

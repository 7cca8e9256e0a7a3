// Arithmetic on short vectors. It uses no library and no fused operation, so that every CPU gets the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
constexpr int kVector = 8;
#else
constexpr int kVector = 4;
#endif
using Wholes = int32_t __attribute__((vector_size(4 * kVector)));
using Floats = float __attribute__((vector_size(4 * kVector)));

template <class To>
inline To bits_at(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

inline Wholes load(const int32_t* from) { return bits_at<Wholes>(from); }
inline Floats load(const float* from) { return bits_at<Floats>(from); }
inline void store(int32_t* to, Wholes values) { std::memcpy(to, &values, sizeof values); }
inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }
inline Wholes spread(int32_t value) { return value - Wholes{}; }
inline Floats spread(float value) { return value - Floats{}; }
inline Floats to_floats(Wholes values) { return __builtin_convertvector(values, Floats); }
inline Wholes larger(Wholes one, Wholes other) { return one > other ? one : other; }

inline int32_t largest(Wholes values) {
  int32_t found = INT32_MIN;
  for (int32_t value : bits_at<std::array<int32_t, kVector>>(&values)) found = std::max(found, value);
  return found;
}

// exp(x) = 2^n exp(rest), with Taylor's series for the rest. It is 0 below -87.
inline Floats exponential(Floats x) {
  x = x > 88.f ? spread(88.f) : x;
  const float rounder = 0x1.8p23f;  // adding it leaves a whole number in the low bits
  const Floats shifted = rounder + x * 1.44269504f, n = shifted - rounder;
  const Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f, square = rest * rest;
  const Floats high = 1.f / 24 + rest * (1.f / 120) + square * (1.f / 720 + rest * (1.f / 5040));
  const Floats series = 1.f + (rest + square * (1.f / 2 + rest * (1.f / 6) + square * high));
  return x < -87.f ? Floats{} : series * Floats((Wholes(shifted) + 127) << 23);
}

// log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m is positive and m is near 1.
inline Floats logarithm(Floats x) {
  const int32_t root_of_half = 0x3f3504f3;
  const Wholes n = (Wholes(x) - root_of_half) >> 23;
  const Floats m = Floats(Wholes(x) - (n << 23)), ratio = (m - 1) / (m + 1), square = ratio * ratio;
  const Floats series = 2.f / 3 + square * (2.f / 5) + square * square * (2.f / 7 + square * (2.f / 9));
  return to_floats(n) * 0.693147181f + ratio * (2 + square * series);
}

// A count below 1 is taken as 1.
inline Floats log_of(Wholes counts) { return logarithm(to_floats(larger(counts, spread(1)))); }

inline const auto kLogs = [] {
  std::array<float, 1024> logs;
  for (int32_t count = 0; count < int32_t(logs.size()); count++) logs[count] = log_of(spread(count))[0];
  return logs;
}();

inline float log_of(int32_t count) { return uint32_t(count) < kLogs.size() ? kLogs[count] : log_of(spread(count))[0]; }

// Finds the first of the largest among one or more numbers, and may read a vector past them.
// None is negative, so their bits are in order too.
inline int32_t first_largest(const float* values, int32_t count) {
  Wholes places, best = spread(INT32_MIN), firsts{};
  for (int lane = 0; lane < kVector; lane++) places[lane] = lane;
  for (int32_t at = 0; at < count; at += kVector, places += kVector) {
    const Wholes bits = bits_at<Wholes>(values + at) & (places < count);
    firsts = bits > best ? places : firsts;
    best = larger(best, bits);
  }
  return std::min(-largest(best == largest(best) ? -firsts : spread(-count)), count - 1);
}

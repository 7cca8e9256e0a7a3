// Logarithms and exponentials in plain arithmetic: loops over them vectorise, and every CPU gets the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// exp(x) = 2^n exp(rest), with Taylor's series for the rest. It is 0 below -87.
inline float exponential(float x) {
  x = x > 88.f ? 88.f : x;
  const float rounder = 0x1.8p23f;  // adding it leaves a whole number in the low bits
  const float shifted = rounder + x * 1.44269504f, n = shifted - rounder;
  const float rest = x - n * 0.693359375f + n * 2.12194440e-4f, square = rest * rest;
  const float high = 1.f / 24 + rest * (1.f / 120) + square * (1.f / 720 + rest * (1.f / 5040));
  const float series = 1.f + (rest + square * (1.f / 2 + rest * (1.f / 6) + square * high));
  return x < -87.f ? 0.f : series * same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
}

// log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m is positive and m is near 1.
inline float logarithm(float x) {
  const int32_t bits = same_bits<int32_t>(x), root_of_half = 0x3f3504f3, n = (bits - root_of_half) >> 23;
  const float m = same_bits<float>(bits - n * (1 << 23)), ratio = (m - 1) / (m + 1), square = ratio * ratio;
  const float series = 2.f / 3 + square * (2.f / 5) + square * square * (2.f / 7 + square * (2.f / 9));
  return n * 0.693147181f + ratio * (2 + square * series);
}

inline const auto kLogs = [] {
  std::array<float, 8192> logs{};
  for (size_t count = 1; count < logs.size(); count++) logs[count] = logarithm(count);
  return logs;
}();

// A count below 1 is taken as 1.
inline float log_of(int32_t count) {
  return uint32_t(count) < kLogs.size() ? kLogs[count] : logarithm(std::max(count, 1));
}

// Finds the first of the largest among one or more numbers. None is negative, so their bits are in order too.
inline int64_t first_largest(const float* values, int64_t count) {
  int32_t largest = INT32_MIN;
  for (int64_t at = 0; at < count; at++) largest = std::max(largest, same_bits<int32_t>(values[at]));
  int64_t at = 0;
  while (same_bits<int32_t>(values[at]) != largest) at++;
  return at;
}

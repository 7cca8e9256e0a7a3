// The ring of the latest responses and its index, which journal.py lays out.
#pragma once

#include <array>

#include "table.h"

constexpr int kLongestMatch = 128, kJournalWays = 4;
constexpr std::array<int, 6> kIndexedLengths{3, 6, 12, 24, 48, 96};
constexpr int kIndexed = kIndexedLengths.back();

struct Match {
  int32_t place, length;  // the place follows the tokens that match
};

class Journal {
 public:
  template <class Remaining>
  explicit Journal(Buffers<Remaining>& from)
      : tokens_(from.ints({kAny})), index_(from.ints({kIndexedLengths.size(), kAny, kJournalWays})) {
    require(is_power_of_two(size()) && is_power_of_two(index_.shape[1]), "a journal has the wrong size");
  }

  int32_t& operator[](int64_t position) const { return tokens_.data[position & (size() - 1)]; }

  // Adds `count` tokens and a separator at `end`, and gives the new end.
  int32_t append(int64_t end, const int32_t* text, int64_t count) const {
    const int64_t first = std::max<int64_t>(count + 1 - size(), 0);
    for (int64_t offset = first; offset < count; offset++) (*this)[end + offset] = text[offset];
    (*this)[end + count] = kNoToken;
    for (int64_t position = end + first; position < end + count; position++) {
      int32_t wrapped[kIndexed];
      const int64_t place = position & (size() - 1);
      if (place < kIndexed)
        for (int at = 0; at < kIndexed; at++) wrapped[at] = (*this)[place - kIndexed + at];
      for (int32_t* ways : buckets(place < kIndexed ? wrapped + kIndexed : tokens_.data + place)) {
        for (int way = kJournalWays - 1; way > 0; way--) ways[way] = ways[way - 1];
        ways[0] = place;
      }
    }
    return (end + count + 1) & (size() - 1);
  }

  // Compares the kLongestMatch tokens before `end` with the text at each place that the index suggests.
  auto matches(const int32_t* end) const {
    std::array<Match, kIndexedLengths.size() * kJournalWays> found;
    Match* next = found.data();
    for (const int32_t* ways : buckets(end))
      for (int way = 0; way < kJournalWays; way++) *next++ = {ways[way], 0};
    for (Match* match = found.data(); match < next; match++) {
      if (std::any_of(found.data(), match, [&](Match earlier) { return earlier.place == match->place; })) continue;
      for (int back = 1; back <= kLongestMatch && end[-back] >= 0; match->length = back++)
        if ((*this)[int64_t(match->place) - back] != end[-back]) break;
    }
    return found;
  }

 private:
  static constexpr auto kMultipliers = [] {
    std::array<uint32_t, kIndexed> powers{};
    uint32_t power = 1;
    for (int back = 1; back <= kIndexed; back++) powers[kIndexed - back] = power *= kMultiplier;
    return powers;
  }();

  int64_t size() const { return tokens_.shape[0]; }

  std::array<int32_t*, kIndexedLengths.size()> buckets(const int32_t* end) const {
    std::array<int32_t*, kIndexedLengths.size()> found;
    uint32_t mixed = 0;
    int hashed = 0;
    for (size_t kind = 0; kind < found.size(); hashed = kIndexedLengths[kind++]) {
      for (int at = -kIndexedLengths[kind]; at < -hashed; at++)
        mixed += uint32_t(end[at]) * kMultipliers[kIndexed + at];
      __builtin_prefetch(found[kind] = index_.row(kind) + scramble(mixed, index_.shape[1]) * kJournalWays);
    }
    return found;
  }

  Ints tokens_, index_;
};

// Finds pages in the n-gram table, which table.py lays out.
#pragma once

#include "arrays.h"

constexpr int kCells = 8, kWays = 16, kLongestContext = 16;
constexpr int32_t kAbsent = -1;
constexpr uint32_t kMultiplier = 0x9E3779B1;

inline int64_t scramble(uint32_t mixed, int64_t buckets) {
  mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B;
  return (mixed ^ mixed >> 13) & (buckets - 1);
}

inline int64_t hash_tokens(const int32_t* tokens, int count, int64_t buckets) {
  uint32_t mixed = 0;
  for (int at = 0; at < count; at++) mixed = (mixed + uint32_t(tokens[at])) * kMultiplier;
  return scramble(mixed, buckets);
}

// In the table, each page is followed by its key.
struct Page {
  int32_t tokens[kCells], counts[kCells], total, distinct, stamp;
};
constexpr int kPageColumns = sizeof(Page) / sizeof(int32_t);
constexpr Page kEmptyPage{};

struct Key {
  int32_t values[kLongestContext + 1];  // the context, then the page's number
  int32_t* bucket;                      // its ways in the index
};

class Table {
 public:
  template <class Remaining>
  explicit Table(Buffers<Remaining>& from) : pages_(from.ints({kAny, kAny})), index_(from.ints({kAny, kAny})) {
    require(size() > 0 && size() <= INT32_MAX && is_power_of_two(buckets()) && ways() >= kWays,
            "a table has the wrong size");
    require(max_ngram() >= 1 && max_ngram() <= kLongestContext, "a table's keys have the wrong length");
  }

  int64_t size() const { return pages_.shape[0]; }
  int64_t buckets() const { return index_.shape[0]; }
  int64_t ways() const { return index_.shape[1]; }  // more than kWays if a bucket overflowed when it was built
  int64_t max_ngram() const { return pages_.shape[1] - kPageColumns - 1; }
  Page& page(int64_t row) const { return *reinterpret_cast<Page*>(pages_.row(row)); }
  int32_t* key_at(int64_t row) const { return pages_.row(row) + kPageColumns; }
  const Page& read(int32_t row) const { return row == kAbsent ? kEmptyPage : page(row); }
  int32_t* bucket_of(const int32_t* key) const { return index_.row(hash_tokens(key, max_ngram() + 1, buckets())); }

  // Makes the key for the `length` tokens before `end`, which are at most `max_ngram`, and starts to fetch its bucket.
  const Key& make_key(Key& key, const int32_t* end, int length, int32_t number) const {
    const int width = max_ngram();
    for (int back = 1; back <= width; back++)
      key.values[width - back] = back > length ? kNoToken : end[-back] < 0 ? kNoToken - 1 : end[-back];
    key.values[width] = number;
    __builtin_prefetch(key.bucket = bucket_of(key.values));
    return key;
  }

  // Starts to fetch the likeliest page for a key: a bucket seldom holds many.
  void prefetch(const Key& key) const {
    const int64_t row = std::clamp<int64_t>(key.bucket[0], 0, size() - 1);
    for (const int32_t* part : {page(row).tokens, &page(row).total, key_at(row) + max_ngram()})
      __builtin_prefetch(part);
  }

  // Gives the key's row, or kAbsent.
  int32_t find(const Key& key) const {
    int32_t found = kAbsent;
    auto look_in = [&](int64_t way) {
      const int32_t row = key.bucket[way];
      if (row > found && row < size() && holds(row, key)) found = row;
    };
    uint32_t taken = 0;  // most ways are empty, which vector instructions see at once
    for (int way = 0; way < kWays; way++) taken |= key.bucket[way] >= 0 ? 1u << way : 0;
    for (; taken; taken &= taken - 1) look_in(__builtin_ctz(taken));
    for (int64_t way = kWays; way < ways(); way++) look_in(way);
    return found;
  }

 private:
  bool holds(int32_t row, const Key& key) const {
    int32_t differs = 0;
    for (int at = 0; at <= max_ngram(); at++) differs |= key_at(row)[at] ^ key.values[at];
    return !differs;
  }

  Ints pages_, index_;
};

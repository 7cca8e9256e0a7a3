// What one request's own text, the journal and the recycled tokens say about a node, as in blend_evidence.py.
#pragma once

#include <optional>
#include <vector>

#include "journal.h"
#include "vectors.h"

constexpr int kPattern = 12, kLanes = 64, kWindow = 4096, kPlaceBits = 12;
constexpr int kRepeats = 8, kLeastRepeat = 3, kRepeatLanes = 32;

struct Request {
  const int32_t* tokens;
  int32_t length, prompt_length;
  const int32_t* end;  // of its tail of kLongestMatch tokens
  int32_t pending;     // how many of those are not yet committed
  int32_t limit;
};

// Each lane's best place: its pattern, then kPlaceBits of its place in the window. An empty lane is negative.
using Echoes = std::array<int32_t, kLanes>;

// Keeps each node's pattern at every place, since a child's follows from its parent's by one comparison.
class Window {
 public:
  void open(const Request& request) {
    start_ = std::max(request.length - kWindow, 0);
    length_ = request.length - start_;
    size_ = kMargin + (length_ + kLanes - 1) / kLanes * kLanes;
    text_.assign(size_, kNoToken - 1);
    const int before = std::min(start_, kMargin);
    std::copy_n(request.tokens + start_ - before, before + length_, text_.begin() + kMargin - before);
    places_.assign(size_, INT32_MIN);
    for (int place = 0; place < length_; place++) places_[kMargin + place] = place;
    patterns_.resize(std::max<size_t>(patterns_.size(), size_t(request.limit + 1) * size_));
    // The root's tail is read a token at a time, to and fro between the first two nodes' room.
    static_assert(kPattern % 2 == 0);
    for (int back = kPattern; back > 0; back--) step(back % 2, 1 - back % 2, request.end[-back]);
  }

  // Works out the patterns of `node`, which is `token` below `parent`.
  void step(int64_t parent, int64_t node, int32_t token) {
    const int32_t *above = &patterns_[parent * size_], *text = text_.data(), *places = places_.data();
    int32_t* own = &patterns_[node * size_];
    auto step_at = [=](int at) {
      const Wholes earlier = load(above + at - 1) >> 1 & (kLatest - kWindow);
      const Wholes pattern = earlier | ((load(text + at - 1) == token) & kLatest);
      store(own + at, pattern);
      return pattern | load(places + at);
    };
    for (int at = kVector; at < kMargin; at += kVector) step_at(at);
    Wholes best[kLanes / kVector];
    for (Wholes& lanes : best) lanes = spread(-1);
    for (int block = kMargin, size = size_; block < size; block += kLanes)
      for (int part = 0; part < kLanes / kVector; part++)
        best[part] = larger(best[part], step_at(block + part * kVector));
    std::memcpy(echoes_.data(), best, sizeof best);
  }

  const Echoes& echoes() const { return echoes_; }  // of the last node stepped to
  int filled_lanes() const { return std::min(length_, kLanes); }
  int32_t start() const { return start_; }
  int32_t length() const { return length_; }
  int32_t token(int place) const { return text_[kMargin + place]; }

 private:
  static constexpr int kMargin = 24;  // places before the window, from which its first patterns follow
  static constexpr int32_t kLatest = 1 << (kPlaceBits + kPattern - 1);
  static_assert(kWindow == 1 << kPlaceBits && kMargin >= kVector + kPattern);

  int32_t start_, length_, size_;
  std::vector<int32_t> text_, places_, patterns_;
  Echoes echoes_;
};

using Repeats = std::array<Match, kRepeats>;  // one that has ended has the length 0

// Keeps the longest matches, and the first among equals.
template <size_t count>
Repeats longest(const std::array<Match, count>& matches) {
  Repeats kept{};
  for (Match match : matches) {
    if (match.length < kLeastRepeat || match.length <= kept.back().length) continue;
    int at = kRepeats - 1;
    for (; at > 0 && kept[at - 1].length < match.length; at--) kept[at] = kept[at - 1];
    kept[at] = match;
  }
  return kept;
}

// Finds each lane's longest match in the request, and the latest among equals.
inline Repeats own_repeats(const Request& request) {
  const int32_t *text = request.tokens, *end = request.end;
  auto repeats_at = [&](int place) {
    static_assert(kLeastRepeat == 3);
    return (text[place - 1] == end[-1]) & (text[place - 2] == end[-2]) & (text[place - 3] == end[-3]);
  };
  std::array<Match, kRepeatLanes> best{};
  constexpr int kBlock = 64;  // most blocks have no repeat, which vector instructions see at once
  for (int last = request.length; last > kLeastRepeat; last -= kBlock) {
    const int first = std::max(last - kBlock, kLeastRepeat);
    int32_t any = 0;
    for (int place = first; place < last; place++) any |= repeats_at(place);
    for (int place = last - 1; any && place >= first; place--) {
      Match& lane = best[place % kRepeatLanes];
      const int most = std::min(place, kLongestMatch);
      if (!repeats_at(place) || most <= lane.length) continue;
      int length = kLeastRepeat;
      while (length < most && text[place - length - 1] == end[-length - 1]) length++;
      if (length > lane.length) lane = {place, length};
    }
  }
  return longest(best);
}

// A match that runs into the end of the text goes on with its own copy.
inline int32_t own_token(const Request& request, int32_t place, int32_t depth) {
  const int32_t period = std::max(request.length + request.pending - place, 1);
  const int64_t position = int64_t(place) + (depth < period ? depth : depth % period);
  return position < request.length ? request.tokens[position] : kNoToken;
}

// One table of recycled.py.
struct Recycled {
  Ints contexts, tokens;
  Reals probs;

  explicit Recycled(Arguments& from)
      : contexts(from.ints({kAny, kAny})),
        tokens(from.ints({contexts.shape[0], kAny})),
        probs(from.reals({tokens.shape[0], tokens.shape[1]})) {
    const int64_t slots = contexts.shape[0], length = contexts.shape[1];
    require(length >= 1 && length <= kPattern && (length == 1 ? slots > 0 : is_power_of_two(slots)),
            "a table of recycled tokens has the wrong size");
  }

  // Gives the row that holds the context before `end`, if any does.
  std::optional<int64_t> find(const int32_t* end) const {
    const int64_t slots = contexts.shape[0], length = contexts.shape[1];
    const int64_t slot =
        length == 1 ? std::clamp<int64_t>(end[-1], 0, slots - 1) : hash_tokens(end - length, length, slots);
    return std::equal(end - length, end, contexts.row(slot)) ? std::optional(slot) : std::nullopt;
  }
};

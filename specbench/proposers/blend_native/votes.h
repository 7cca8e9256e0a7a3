// Turns evidence into one estimate of the next token, as in blend_weights.py.
#pragma once

#include "evidence.h"
#include "reals.h"

constexpr int kCounted = 4;

// The fields of VoteWeights, in their order.
struct Weights {
  float echo[3], echo_run, echo_resumes[3], echo_others[3], echo_distance[3], echo_crowd[3], echo_in_response;
  float repeat[2], repeat_length, repeat_crowd, repeat_beaten, outmatched;
  float counted[kCounted], counted_share[kCounted], counted_seen[kCounted], counted_settled[kCounted];
  float recycled[2], recycled_prob[2];
  float sharpness, unseen[2];
};

// A node's candidates, in the order of their first votes.
struct Offer {
  int32_t* tokens;
  float* chances;
  int count;
};

struct Agreement {
  uint8_t run;      // how many of the latest tokens agree
  uint8_t resumes;  // whether agreement resumes after one different token
  uint8_t others;   // how many other tokens agree
};

inline const auto kAgreements = [] {
  std::array<Agreement, 1 << kPattern> all{};
  for (uint32_t pattern = 0; pattern < all.size(); pattern++) {
    const uint8_t run = __builtin_clz(~(pattern << (32 - kPattern)));
    all[pattern] = {run, uint8_t(pattern << (run + 1) >> (kPattern - 1) & 1), uint8_t(__builtin_popcount(pattern) - run)};
  }
  return all;
}();

// Collects the votes at one node.
class Ballot {
 public:
  static constexpr int kMostTables = 2, kMostRecycled = 2, kMostTop = 8;
  static constexpr int kMostVotes = 2 * kRepeats + kMostTables * kCounted * kCells + kLanes + kMostRecycled * kMostTop;

  explicit Ballot(const Weights& weights) : weights_(weights) {}

  void open(int32_t longest_repeat) {
    count_ = 0, longest_ = log_of(longest_repeat);
    outmatched_ = weights_.outmatched * std::max(longest_ - log_of(kPattern), 0.f);
  }

  void add_repeats(int kind, const int32_t* tokens, const int32_t* lengths) {
    for (int at = 0; at < kRepeats; at++) {
      if (lengths[at] <= 0) continue;
      int crowd = 0;
      for (int other = 0; other < kRepeats; other++) crowd += lengths[other] >= lengths[at];
      const float length = log_of(lengths[at]);
      add(tokens[at], weights_.repeat[kind] + weights_.repeat_length * length +
                          weights_.repeat_beaten * (length - longest_) + weights_.repeat_crowd * log_of(crowd));
    }
  }

  void add_followers(int length, const Page& page) {
    const int kind = length - 1;
    const float total = log_of(page.total), settled = log_of(page.total + 1 - page.distinct) - log_of(page.total + 1);
    for (int cell = 0; cell < kCells; cell++) {
      if (page.counts[cell] <= 0) continue;
      const float count = log_of(page.counts[cell]);
      add(page.tokens[cell], weights_.counted[kind] + weights_.counted_share[kind] * (count - total) +
                                 weights_.counted_seen[kind] * (count - log_of(page.counts[cell] + 4)) +
                                 weights_.counted_settled[kind] * settled + outmatched_);
    }
  }

  // `ahead` is how far the node lies past the committed text.
  void add_echoes(const Window& window, int32_t ahead, int32_t prompt_length) {
    const int lanes = window.filled_lanes();
    uint8_t runs[kLanes] = {};  // one more than each lane's run, and 0 for an empty lane
    for (int lane = 0; lane < lanes; lane++) runs[lane] = kAgreements[window.echoes()[lane] >> kPlaceBits].run + 1;
    float by_run[kPattern + 1];
    for (int run = 0; run <= kPattern; run++) {
      uint8_t crowd = 0;
      for (uint8_t other : runs) crowd += other > run;
      if (!crowd) break;
      const int kind = std::min(run, 2);
      // Echoes that agree throughout are also repeats, so together they count as one.
      by_run[run] = weights_.echo[kind] + weights_.echo_run * kLogs[run] +
                    (run == kPattern ? -kLogs[crowd] : weights_.echo_crowd[kind] * kLogs[crowd] + outmatched_);
    }
    const int32_t node = window.length() + ahead, response = prompt_length - window.start();
    int count = count_;
    for (int lane = 0; lane < lanes; lane++) {
      const int32_t echo = window.echoes()[lane], place = echo & (kWindow - 1);
      const auto [run, resumes, others] = kAgreements[echo >> kPlaceBits];
      const int kind = std::min<int>(run, 2);
      tokens_[count] = window.token(place);
      terms_[count] = by_run[run] + weights_.echo_resumes[kind] * kWhether[resumes] +
                      weights_.echo_others[kind] * kLogs[1 + others] + weights_.echo_distance[kind] * log_of(node - place) +
                      weights_.echo_in_response * kWhether[place >= response];
      count += tokens_[count] >= 0;
    }
    count_ = count;
  }

  void add_recycled(int kind, const int32_t* tokens, const float* probs, int count) {
    float terms[kMostTop];
    for (int at = 0; at < count; at++)
      terms[at] = weights_.recycled[kind] + weights_.recycled_prob[kind] * logarithm(probs[at] + 1e-9f);
    for (int at = 0; at < count; at++) add(tokens[at], terms[at]);
  }

  // Adds up each token's votes, and gives their probabilities. The offer has room for kMostVotes.
  void close(Offer& offer) {
    for (int at = 0; at < whole_vectors(count_); at++) terms_[at] = exponential(terms_[at]);
    const float all = add_up(offer), sharpness = weights_.sharpness;
    const int count = whole_vectors(offer.count);
    float *chances = offer.chances, masses[kVector] = {};
    for (int at = 0; at < count; at++) chances[at] = logarithm(sums_[at] + 1e-20f);
    for (int at = 0; at < count; at++) chances[at] = sums_[at] > 0 ? exponential(sharpness * chances[at]) : 0;
    for (int at = 0; at < count; at += kVector)
      for (int lane = 0; lane < kVector; lane++) masses[lane] += chances[at + lane];
    float whole = exponential(weights_.unseen[0] + weights_.unseen[1] * logarithm(1 + all));
    for (float mass : masses) whole += mass;
    for (int at = 0; at < count; at++) chances[at] /= whole;
  }

 private:
  static constexpr int kVector = 8, kSlots = 2048;
  static constexpr float kWhether[] = {0, 1};
  static_assert(kMostVotes % kVector == 0 && kMostVotes < 256);

  static int whole_vectors(int count) { return (count + kVector - 1) / kVector * kVector; }

  void add(int32_t token, float term) {
    tokens_[count_] = token, terms_[count_] = term;
    count_ += token >= 0;
  }

  // Leaves the distinct tokens in the offer and their sums in `sums_`, and gives the sum of all.
  float add_up(Offer& offer) {
    uint8_t numbers[kSlots] = {};  // a hash table of each token's place in the offer, from 1 on
    int32_t distinct[kMostVotes + 1];
    std::fill_n(sums_, whole_vectors(count_), 0.f);
    int count = 0;
    float all = 0;
    for (int vote = 0, votes = count_; vote < votes; vote++) {
      const int32_t token = distinct[0] = tokens_[vote];  // so that an empty slot ends the search too
      uint32_t slot = uint32_t(token) * kMultiplier / (UINT32_MAX / kSlots + 1);
      while (distinct[numbers[slot]] != token) slot = (slot + 1) % kSlots;
      const int is_new = numbers[slot] == 0;  // as arithmetic, since no branch could predict it
      count += is_new;
      const int number = numbers[slot] += count & -is_new;
      distinct[number] = token, sums_[number - 1] += terms_[vote], all += terms_[vote];
    }
    std::copy_n(distinct + 1, offer.count = count, offer.tokens);
    return all;
  }

  const Weights weights_;
  int count_;
  float longest_, outmatched_;
  int32_t tokens_[kMostVotes];
  float terms_[kMostVotes] = {}, sums_[kMostVotes];
};

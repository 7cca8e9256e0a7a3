// Turns evidence into one estimate of the next token, as in blend_weights.py.
#pragma once

#include "evidence.h"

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

// Counts the latest tokens that agree without a gap. A float's exponent gives the highest bit that is not set.
inline Wholes run_length(Wholes pattern) {
  return kPattern + 127 - (Wholes(to_floats((~pattern & ((1 << kPattern) - 1)) * 2 + 1)) >> 23);
}

// Counts the bits that are set.
inline Wholes agreeing(Wholes pattern) {
  static_assert(kPattern <= 12);
  pattern -= pattern >> 1 & 0x555;
  pattern = (pattern & 0x333) + (pattern >> 2 & 0x333);
  return (pattern + (pattern >> 4) + (pattern >> 8)) & 15;
}

// Collects the votes at one node.
class Ballot {
 public:
  static constexpr int kMostTables = 2, kMostRecycled = 2, kMostTop = 8;
  static constexpr int kMostVotes = 2 * kRepeats + kMostTables * kCounted * kCells + kLanes + kMostRecycled * kMostTop;

  explicit Ballot(const Weights& weights) : weights_(weights) {}

  void open(int32_t longest_repeat) {
    count_ = 0;
    longest_ = log_of(longest_repeat);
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
    float terms[kCells];
    for (int cell = 0; cell < kCells; cell += kVector) {
      const Floats count = log_of(load(page.counts + cell)), seen = count - log_of(load(page.counts + cell) + 4);
      store(terms + cell, weights_.counted[kind] + weights_.counted_share[kind] * (count - total) +
                              weights_.counted_seen[kind] * seen + weights_.counted_settled[kind] * settled +
                              outmatched_);
    }
    for (int cell = 0; cell < kCells; cell++) add(page.counts[cell] > 0 ? page.tokens[cell] : kNoToken, terms[cell]);
  }

  // `ahead` is how far the node lies past the committed text.
  void weigh_echoes(const Window& window, int32_t ahead, int32_t prompt_length) {
    const int32_t node = window.length() + ahead, response = prompt_length - window.start();
    Wholes runs[kLanes / kVector], longest = spread(-1);
    Floats terms[kLanes / kVector];
    for (int part = 0; part < kLanes / kVector; part++) {
      const Wholes echo = load(&window.echoes()[part * kVector]), place = echo & (kWindow - 1);
      const Wholes pattern = echo >> kPlaceBits & ((1 << kPattern) - 1), run = run_length(pattern);
      auto for_run = [run](const float* by_kind) {
        return run == 0 ? spread(by_kind[0]) : run == 1 ? spread(by_kind[1]) : spread(by_kind[2]);
      };
      const Wholes resumes = pattern << (run + 1) >> (kPattern - 1) & 1;
      terms[part] = weights_.echo_in_response * to_floats((place >= response) & 1) +
                    for_run(weights_.echo_resumes) * to_floats(resumes) +
                    for_run(weights_.echo_others) * log_of(1 + agreeing(pattern) - run) +
                    for_run(weights_.echo_distance) * log_of(node - place);
      runs[part] = run | (echo < 0);  // a comparison that holds gives -1, as an empty lane's run is
      longest = larger(longest, runs[part]);
    }
    for (int run = largest(longest); run >= 0; run--) {
      Wholes crowds{};
      for (Wholes others : runs) crowds -= others >= run;
      int32_t crowd = 0;
      for (int32_t some : bits_at<std::array<int32_t, kVector>>(&crowds)) crowd += some;
      const int kind = std::min(run, 2);
      // Echoes that agree throughout are also repeats, so together they count as one.
      const float shared = weights_.echo[kind] + weights_.echo_run * kLogs[run] +
                           (run == kPattern ? -kLogs[crowd] : weights_.echo_crowd[kind] * kLogs[crowd] + outmatched_);
      for (int part = 0; part < kLanes / kVector; part++) terms[part] += runs[part] == run ? spread(shared) : Floats{};
    }
    std::memcpy(echo_terms_, terms, sizeof terms);
  }

  // The echoes were weighed earlier, but vote after the counts.
  void add_echoes(const Window& window) {
    int count = count_;
    for (int lane = 0, lanes = window.filled_lanes(); lane < lanes; lane++) {
      const int32_t token = window.token(window.echoes()[lane] & (kWindow - 1));
      tokens_[count] = token;
      terms_[count] = echo_terms_[lane];
      count += token >= 0;
    }
    count_ = count;
  }

  void add_recycled(int kind, const int32_t* tokens, const float* probs, int count) {
    float terms[kMostTop] = {};
    std::copy_n(probs, count, terms);
    for (int at = 0; at < kMostTop; at += kVector)
      store(terms + at, weights_.recycled[kind] + weights_.recycled_prob[kind] * logarithm(load(terms + at) + 1e-9f));
    for (int at = 0; at < count; at++) add(tokens[at], terms[at]);
  }

  // Adds up each token's votes, and gives their probabilities. The offer has room for kMostVotes.
  void close(Offer& offer) {
    for (int at = 0; at < count_; at += kVector) store(terms_ + at, exponential(load(terms_ + at)));
    const float all = add_up(offer);
    const int count = (offer.count + kPartialSums - 1) / kPartialSums * kPartialSums;
    float *chances = offer.chances, masses[kPartialSums] = {};
    for (int at = 0; at < count; at += kVector)
      store(chances + at, weights_.sharpness * logarithm(load(sums_ + at) + 1e-20f));
    for (int at = 0; at < count; at += kVector) {
      const Floats mass = load(sums_ + at) > 0 ? exponential(load(chances + at)) : Floats{};
      store(chances + at, mass);
      store(masses + at % kPartialSums, load(masses + at % kPartialSums) + mass);
    }
    float whole = exponential(weights_.unseen[0] + weights_.unseen[1] * logarithm(spread(1 + all)))[0];
    for (float mass : masses) whole += mass;
    for (int at = 0; at < count; at += kVector) store(chances + at, load(chances + at) / whole);
  }

 private:
  static constexpr int kSlots = 1 << 14;
  static constexpr int kPartialSums = 8;  // whatever the width of a vector, so that all CPUs round alike
  static_assert(kMostVotes % kPartialSums == 0 && kMostVotes < 256);

  void add(int32_t token, float term) {
    tokens_[count_] = token;
    terms_[count_] = term;
    count_ += token >= 0;
  }

  // Leaves the distinct tokens in the offer and their sums in `sums_`, and gives the sum of all.
  float add_up(Offer& offer) {
    const int votes = count_;
    uint8_t first_votes[kSlots];  // by the low bits of a token; only the slots written here are read
    for (int vote = votes - 1; vote >= 0; vote--) first_votes[tokens_[vote] & (kSlots - 1)] = vote;
    float by_first_vote[kMostVotes] = {}, all = 0;
    uint8_t firsts[kMostVotes];
    int count = 0;
    for (int vote = 0; vote < votes; vote++) {
      int first = first_votes[tokens_[vote] & (kSlots - 1)];
      while (tokens_[first] != tokens_[vote]) first++;  // another token has the same low bits
      by_first_vote[first] += terms_[vote];
      all += terms_[vote];
      firsts[count] = vote;
      count += first == vote;
    }
    for (int at = 0; at < count; at++) {
      offer.tokens[at] = tokens_[firsts[at]];
      sums_[at] = by_first_vote[firsts[at]];
    }
    std::fill_n(sums_ + count, kPartialSums, 0.f);
    offer.count = count;
    return all;
  }

  const Weights weights_;
  int count_;
  float longest_, outmatched_, echo_terms_[kLanes];
  int32_t tokens_[kMostVotes];
  float terms_[kMostVotes] = {}, sums_[kMostVotes + kPartialSums];
};

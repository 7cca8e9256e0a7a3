// Grows one request's draft best first, as in blend.py.
#pragma once

#include "guide.h"

struct Settings {
  Weights weights;
  float min_probability;
};

// What all requests draft from.
struct Sources {
  bool echoes, own_repeats;
  std::optional<Journal> journal;
  std::vector<Table> tables;
  std::vector<Recycled> recycled;
};

struct Drafted {
  int32_t *tokens, *parents;
  float* confidence;
  int32_t* source;
};

// Its memory is kept from call to call, and grows to the largest draft.
class Grower {
 public:
  // Each step looks below the newest node, and then drafts the likeliest candidate of any node.
  int32_t grow(const Settings& settings, bool tree, const Sources& sources, const Request& request, const Guide& guide,
               Drafted drafted) {
    sources_ = &sources;
    request_ = request;
    begin(Ballot::kMostVotes + int64_t(guide.count));
    Ballot ballot(settings.weights);
    for (int32_t newest = 0; newest < request.limit; newest++) {
      estimate(newest, ballot);
      guide.mix(nodes_[newest].guided, nodes_[newest].offer);
      choose_next(newest);
      const int32_t parent = tree ? first_largest(best_.data(), newest + 1) : newest;
      Node& above = nodes_[parent];
      const float confidence = above.offer.count ? above.offer.chances[above.choice] : 0, reach = best_[parent];
      if (!(confidence > 0 && reach >= settings.min_probability)) return newest;
      const int32_t token = above.offer.tokens[above.choice];
      Node& node = nodes_[newest + 1];
      descend(above, token, node);
      node.parent = parent;
      node.reach = reach;
      node.guided = guide.step_along(above.guided, token);
      drafted.tokens[newest] = token;
      drafted.parents[newest] = parent;
      drafted.confidence[newest] = confidence;
      drafted.source[newest] = node.guided >= 0;
      above.offer.chances[above.choice] = 0;
      choose_next(parent);
    }
    return request.limit;
  }

 private:
  static constexpr int kOwn = 0, kEarlier = 1;

  struct Node {
    int32_t tail[kPattern], depth, parent, guided;
    int32_t matched[2][kRepeats], following[2][kRepeats];  // each repeat's length on this path, and its next token
    float reach;                                           // the probability of its path
    Offer offer;                                           // a chance is 0 once drafted
    int32_t choice;                                        // the best candidate left
  };

  void begin(int64_t candidates) {
    const size_t nodes = request_.limit + size_t(1);
    auto make_room = [](auto& values, size_t size) { values.resize(std::max(values.size(), size)); };
    make_room(nodes_, nodes);
    make_room(best_, nodes + kVector);
    make_room(tokens_, nodes * candidates);
    make_room(chances_, nodes * candidates + kVector);
    for (size_t at = 0; at < nodes; at++) nodes_[at].offer = {&tokens_[at * candidates], &chances_[at * candidates]};

    repeats_[kOwn] = sources_->own_repeats ? own_repeats(request_) : Repeats{};
    repeats_[kEarlier] = sources_->journal ? longest(sources_->journal->matches(request_.end)) : Repeats{};
    if (sources_->echoes) window_.open(request_);
    Node& root = nodes_[0];
    std::copy_n(request_.end - kPattern, kPattern, root.tail);
    root.depth = root.guided = 0;
    root.reach = 1;
    for (int kind : {kOwn, kEarlier})
      for (int at = 0; at < kRepeats; at++) root.matched[kind][at] = repeats_[kind][at].length;
  }

  static void descend(const Node& above, int32_t token, Node& node) {
    std::copy_n(above.tail + 1, kPattern - 1, node.tail);
    node.tail[kPattern - 1] = token;
    node.depth = above.depth + 1;
    for (int kind : {kOwn, kEarlier})
      for (int at = 0; at < kRepeats; at++) {
        const int32_t length = above.matched[kind][at];
        const bool goes_on = (length > 0) & (above.following[kind][at] == token);
        node.matched[kind][at] = goes_on ? length + 1 : 0;
      }
  }

  void estimate(int32_t number, Ballot& ballot) {
    Node& node = nodes_[number];
    const int32_t* end = node.tail + kPattern;
    const bool echoes = sources_->echoes;
    Key keys[Ballot::kMostTables][kCounted];
    auto each_key = [&](auto work) {
      for (size_t table = 0; table < sources_->tables.size(); table++)
        for (int length = 1; length <= std::min<int>(sources_->tables[table].max_ngram(), kCounted); length++)
          work(sources_->tables[table], keys[table][length - 1], length);
    };
    // Other work is done while the buckets, and then the pages, arrive from memory.
    each_key([&](const Table& table, Key& key, int length) { table.make_key(key, end, length, 0); });
    if (echoes && number > 0) window_.step(node.parent, number, end[-1]);
    ballot.open(follow_repeats(node));
    for (int kind : {kOwn, kEarlier}) ballot.add_repeats(kind, node.following[kind], node.matched[kind]);
    each_key([](const Table& table, Key& key, int) { table.prefetch(key); });
    if (echoes) ballot.weigh_echoes(window_, node.depth + request_.pending, request_.prompt_length);

    each_key([&](const Table& table, Key& key, int length) {
      if (const int32_t row = table.find(key); row != kAbsent) ballot.add_followers(length, table.page(row));
    });
    if (echoes) ballot.add_echoes(window_);
    for (size_t kind = 0; kind < sources_->recycled.size(); kind++)
      if (const Recycled& table = sources_->recycled[kind]; auto row = table.find(end))
        ballot.add_recycled(kind, table.tokens.row(*row), table.probs.row(*row), table.tokens.shape[1]);
    ballot.close(node.offer);
  }

  // Reads the token after each repeat that the node's path still follows, and gives the longest one's length.
  int32_t follow_repeats(Node& node) const {
    int32_t longest = 0;
    for (int kind : {kOwn, kEarlier})
      for (int at = 0; at < kRepeats; at++) {
        if (node.matched[kind][at] <= 0) continue;
        const int32_t place = repeats_[kind][at].place;
        node.following[kind][at] =
            kind == kOwn ? own_token(request_, place, node.depth) : (*sources_->journal)[int64_t(place) + node.depth];
        longest = std::max(longest, node.matched[kind][at]);
      }
    return longest;
  }

  void choose_next(int32_t number) {
    Node& node = nodes_[number];
    node.choice = node.offer.count ? first_largest(node.offer.chances, node.offer.count) : 0;
    best_[number] = node.offer.count ? node.reach * node.offer.chances[node.choice] : 0;
  }

  const Sources* sources_;
  Request request_;
  Window window_;
  Repeats repeats_[2];
  std::vector<Node> nodes_;
  std::vector<float> best_;  // the path probability of each node's best candidate
  std::vector<int32_t> tokens_;
  std::vector<float> chances_;
};

// The suffix trees that forest.py lays out. Adding a token leaves them exactly as it does.
#pragma once

#include <utility>

#include "table.h"

constexpr int32_t kNoNode = 0;

// An index that is out of range, which no sound tree holds, gives the first entry.
template <class Entry>
struct Entries {
  Entry* data;
  int64_t size, width;

  Entries(const Ints& array, int64_t tree)
      : data(reinterpret_cast<Entry*>(array.row(tree))),
        size(array.shape[1]),
        width(array.shape[2] * array.shape[3] * sizeof(int32_t) / sizeof(Entry)) {}
  Entry& operator[](int64_t index) const { return data[index >= 0 && index < size ? index * width : 0]; }
};

struct Forest {
  Ints tokens, visits, links, leaders, edges, used, tips, added;

  template <class Remaining>
  explicit Forest(Buffers<Remaining>& from)
      : tokens(from.ints({kAny, kAny})),
        visits(from.ints({trees(), kAny, 2})),
        links(from.ints({trees(), kAny, 2})),
        leaders(from.ints({trees(), kAny, kAny})),
        edges(from.ints({trees(), kAny, kWays, 3})),
        used(from.ints({trees(), 1, 2})),
        tips(from.ints({kAny, kAny})),
        added(from.ints({texts()})) {
    for (const Ints& array : {tokens, visits, links, leaders, edges})
      require(trees() > 0 && array.row_size > 0, "a forest has an empty array");
    require(depth() >= 2, "a forest is too shallow");
  }

  int64_t trees() const { return tokens.shape[0]; }
  int64_t texts() const { return tips.shape[0]; }
  int32_t depth() const { return tips.shape[1] - 1; }
};

class Tree {
 public:
  Tree(const Forest& forest, int64_t text) : Tree(forest, text % forest.trees(), forest.depth()) {}

  int32_t count(int32_t node) const { return visits_[node].count; }
  int32_t token(int32_t node) const { return tokens_[node / depth_]; }

  int32_t leader(int32_t node, int32_t rank) const {
    const auto [eldest, fork] = links_[node];
    if (!fork) return rank ? kNoNode : eldest;
    return rank < leaders_.width ? (&leaders_[fork])[rank] : kNoNode;
  }

  int32_t child(int32_t parent, int32_t wanted) const {
    const auto [eldest, fork] = links_[parent];
    if (eldest == kNoNode || token(eldest) == wanted) return eldest;
    const Edge* edge = fork ? edge_for(parent, wanted) : nullptr;
    return edge ? edge->child : kNoNode;
  }

  // Moves `tips` on by a token, without counting it.
  void follow(int32_t* tips, int32_t token) const {
    for (int length = depth_; length > 0; length--) tips[length] = child(tips[length - 1], token);
  }

  // Counts a token after each of `tips`, and moves them on.
  void add(int32_t* tips, int32_t token, bool by_count) const {
    if (token < 0) return std::fill(tips + 1, tips + depth_ + 1, kNoNode);
    tokens_[++used_[0].place] = token;
    int32_t parent = tips[0];
    for (int length = 0; length < depth_; length++)
      parent = std::exchange(tips[length + 1], parent == kNoNode ? kNoNode : visit(parent, length, token, by_count));
  }

 private:
  struct Visits { int32_t count, last_end; };
  struct Links { int32_t eldest, fork; };
  struct Edge { int32_t parent, token, child; };
  struct Used { int32_t place, fork; };

  Tree(const Forest& all, int64_t tree, int32_t depth)
      : tokens_(all.tokens, tree), leaders_(all.leaders, tree), visits_(all.visits, tree), links_(all.links, tree),
        edges_(all.edges, tree), used_(all.used, tree), depth_(depth) {}

  // Gives the edge, or else the first free way of its bucket, or else null.
  Edge* edge_for(int32_t parent, int32_t token) const {
    const int32_t key[] = {parent, token};
    Edge* ways = &edges_[hash_tokens(key, 2, 1 << 30) % edges_.size];
    for (Edge* way = ways; way < ways + kWays; way++)
      if (way->parent == kNoNode || (way->parent == parent && way->token == token)) return way;
    return nullptr;
  }

  int32_t visit(int32_t parent, int length, int32_t token, bool by_count) const {
    int32_t node = child(parent, token);
    const int32_t place = used_[0].place, times = count(node) + 1;
    if (node == kNoNode) {
      node = place * depth_ + length;
      adopt(parent, token, node);
    }
    visits_[node] = {times, place};
    if (const int32_t fork = links_[parent].fork) promote(&leaders_[fork], node, by_count);
    return node;
  }

  void adopt(int32_t parent, int32_t token, int32_t node) const {
    links_[node] = {};
    auto& [eldest, fork] = links_[parent];
    if (eldest == kNoNode) {
      eldest = node;
      return;
    }
    if (Edge* edge = edge_for(parent, token)) *edge = {parent, token, node};
    if (fork) return;
    fork = ++used_[0].fork;
    int32_t* leaders = &leaders_[fork];
    std::fill_n(leaders, leaders_.width, kNoNode);
    leaders[0] = eldest;
  }

  // The node goes before the first leader that yields to it. If it was no leader, the last one drops out.
  void promote(int32_t* leaders, int32_t node, bool by_count) const {
    int32_t* const end = leaders + leaders_.width;
    int32_t* to = std::find_if(leaders, end, [&](int32_t leader) {
      return leader == node || (by_count ? count(leader) < count(node) : leader == kNoNode);
    });
    if (to == end) return;
    int32_t* from = std::find(to, end - 1, node);
    std::copy_backward(to, from, from + 1);
    *to = node;
  }

  const Entries<int32_t> tokens_, leaders_;
  const Entries<Visits> visits_;
  const Entries<Links> links_;
  const Entries<Edge> edges_;
  const Entries<Used> used_;
  const int32_t depth_;
};

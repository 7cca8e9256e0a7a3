// Grows the branch that branches.py does, but one match after another.
#pragma once

#include <vector>

#include "forest.h"

struct Branch {
  struct Node {
    int32_t in_tree, parent;
    float share, reach;  // of the parent's count, and the path's probability
  };
  struct Grown : Node {
    int32_t children;  // drafted so far
    Node offer;        // the next of them
  };
  std::vector<Grown> nodes;  // the first is the match itself
  float score = 0;

  int64_t count() const { return nodes.empty() ? 0 : nodes.size() - 1; }

  void grow(const Tree& tree, int32_t match, float budget, float min_prob) {
    auto renew_offer = [&](int32_t parent) {
      Grown& above = nodes[parent];
      const int32_t child = tree.leader(above.in_tree, above.children);
      const float share = float(tree.count(child)) / float(std::max(tree.count(above.in_tree), 1));
      above.offer = {child, parent, share, above.reach * share >= min_prob ? above.reach * share : 0};
    };
    nodes.assign(1, {{match, 0, 1, 1}});
    score = 0;
    renew_offer(0);
    while (count() < budget) {
      const Node next = std::max_element(nodes.begin(), nodes.end(), [](const Grown& one, const Grown& other) {
        return one.offer.reach < other.offer.reach;
      })->offer;
      if (!(next.reach > 0)) return;
      score += next.reach;
      nodes.push_back({next});
      nodes[next.parent].children++;
      renew_offer(next.parent);
      renew_offer(count());
    }
  }
};

// `matches` has the nodes of the last 0 to `depth` tokens, and `budgets` an entry for all but the first and the last.
inline Branch best_branch(const Tree& tree, const std::vector<int32_t>& matches, const float* budgets, float min_prob,
                          int64_t width) {
  Branch best, rival;
  for (size_t length = matches.size() - 2; length > 0; length--) {
    const float budget = std::min<float>(budgets[length - 1], width);
    if (matches[length] == kNoNode || !(budget > best.score)) continue;  // a node scores at most 1
    rival.grow(tree, matches[length], budget, min_prob);
    if (rival.score > best.score) std::swap(best, rival);
  }
  return best;
}

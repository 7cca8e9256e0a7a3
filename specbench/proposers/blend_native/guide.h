// The drafter's own tree as one more source, as in blend_guided.py.
#pragma once

#include "votes.h"

struct Guide {
  const int32_t *tokens, *parents;
  const float* confidence;
  int count = 0;

  // Finds the child of `node` that holds `token`, or -1.
  int32_t step_along(int32_t node, int32_t token) const {
    for (int at = 0; at < count; at++)
      if (parents[at] == node && tokens[at] == token) return at + 1;
    return -1;
  }

  // Each side has half the say, and what the other leaves unclaimed. The offer has room for `count` more.
  void mix(int32_t node, Offer& offer) const {
    const int counted = offer.count;
    float ours = 0, theirs = 0;
    for (int at = 0; at < count; at++) {
      if (parents[at] != node || !(confidence[at] > 0)) continue;
      offer.tokens[offer.count] = tokens[at];
      offer.chances[offer.count++] = confidence[at];
      theirs += confidence[at];
    }
    if (offer.count == counted) return;
    const float scale = std::max(theirs, 1.f);
    for (int at = 0; at < counted; at++) ours += offer.chances[at];
    for (int at = 0; at < counted; at++) offer.chances[at] *= 1 - theirs / scale / 2;
    for (int guess = counted; guess < offer.count; guess++)
      offer.chances[guess] = offer.chances[guess] / scale * (1 - ours / 2);
    for (int at = 0; at < counted; at++) {
      const float chance = offer.chances[at];
      for (int guess = counted; guess < offer.count; guess++)
        if (offer.tokens[guess] == offer.tokens[at]) {
          offer.chances[guess] += chance;
          offer.chances[at] = 0;
        }
    }
  }
};

// The entry points that XLA calls. A `state` is also the first arguments, in the same memory, and is changed in place.
#include "branches.h"
#include "journal.h"
#include "learning.h"

namespace {

struct Passage {
  const int32_t* text;
  int64_t start, end;
};

// Reads the arguments that follow the state.
Passage passage_in(ffi::RemainingArgs all, size_t state) {
  Arguments arguments(all, state);
  const Ints text = arguments.ints({kAny});
  const int64_t start = std::clamp<int64_t>(*arguments.ints({}).data, 0, text.shape[0]);
  return {text.data, start, std::clamp<int64_t>(*arguments.ints({}).data, start, text.shape[0])};
}

ffi::Error learn(ffi::RemainingArgs arguments, ffi::RemainingRets state, bool evicts_least_recent) {
  return guarded([&] {
    Results results(state);
    const Table table(results);
    const Ints hand = results.ints({}), clock = results.ints({});
    const auto [text, start, end] = passage_in(arguments, state.size());
    Learner(table, *hand.data, *clock.data, evicts_least_recent).learn(text, start, end);
  });
}

ffi::Error append(ffi::RemainingArgs arguments, ffi::RemainingRets state) {
  return guarded([&] {
    Results results(state);
    const Journal journal(results);
    int32_t& written = *results.ints({}).data;
    const auto [text, start, end] = passage_in(arguments, state.size());
    written = journal.append(written, text + start, end - start);
  });
}

ffi::Error extend(ffi::RemainingArgs all, ffi::RemainingRets state, bool by_count) {
  return guarded([&] {
    Results results(state);
    Arguments arguments(all, state.size());
    const Forest forest(results);
    const Ints texts = arguments.ints({forest.texts(), kAny}), ends = arguments.ints({forest.texts()});
    for (int64_t text = 0; text < forest.texts(); text++) {
      const Tree tree(forest, text);
      const int64_t end = std::min<int64_t>(ends.data[text], texts.shape[1]);
      for (int32_t& added = forest.added.data[text]; added >= 0 && added < end; added++)
        tree.add(forest.tips.row(text), texts.row(text)[added], by_count);
    }
  });
}

ffi::Error branch(ffi::RemainingArgs all, ffi::RemainingRets branches) {
  return guarded([&] {
    Arguments arguments(all);
    const Forest forest(arguments);
    const int64_t texts = forest.texts(), depth = forest.depth();
    const Ints tails = arguments.ints({texts, depth}), unseen = arguments.ints({texts});
    const Reals budgets = arguments.reals({texts, depth - 1}), min_prob = arguments.reals({});
    Results results(branches);
    const Ints counts = results.ints({texts});
    const Reals scores = results.reals({texts});
    const Ints tokens = results.ints({texts, kAny}), parents = results.ints({texts, tokens.shape[1]});
    const Reals shares = results.reals({texts, tokens.shape[1]});
    const int64_t width = tokens.shape[1];

    for (int64_t text = 0; text < texts; text++) {
      const Tree tree(forest, text);
      std::vector<int32_t> matches(forest.tips.row(text), forest.tips.row(text + 1));
      for (int64_t left = std::min<int64_t>(unseen.data[text], depth); left > 0; left--)
        tree.follow(matches.data(), tails.row(text)[depth - left]);
      const Branch best = best_branch(tree, matches, budgets.row(text), *min_prob.data, width);
      counts.data[text] = best.count();
      scores.data[text] = best.score;
      for (int64_t at = 0; at < width; at++) {
        const auto node = at < best.count() ? best.nodes[at + 1] : Branch::Grown{};
        tokens.row(text)[at] = tree.token(node.in_tree);
        parents.row(text)[at] = node.parent;
        shares.row(text)[at] = node.share;
      }
    }
  });
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_learn, learn,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<bool>("evicts_least_recent"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_append, append, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_extend, extend,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<bool>("by_count"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_branch, branch, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
#pragma GCC visibility pop

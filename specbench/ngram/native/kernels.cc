// The entry points that XLA calls. Each result is also an argument, in the same memory, and is changed in place.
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

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_learn, learn,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<bool>("evicts_least_recent"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_append, append, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
#pragma GCC visibility pop

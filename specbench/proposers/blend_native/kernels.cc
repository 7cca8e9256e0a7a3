// The entry point that XLA calls. It reads the arrays in the order in which __init__.py lists them.
#include <memory>

#include "growth.h"

namespace {

Sources sources_in(Arguments& arguments, bool echoes, bool own_repeats, bool journal, int tables, int recycled) {
  require(tables <= Ballot::kMostTables && recycled <= Ballot::kMostRecycled, "blend was given too many tables");
  Sources sources{echoes, own_repeats};
  if (journal) sources.journal.emplace(arguments);
  for (int table = 0; table < tables; table++) sources.tables.emplace_back(arguments);
  for (int table = 0; table < recycled; table++) sources.recycled.emplace_back(arguments);
  for (const Recycled& table : sources.recycled)
    require(table.tokens.shape[1] <= Ballot::kMostTop, "too many tokens are recycled");
  return sources;
}

struct Batch {
  Ints tokens, length, prompt_length, tail, pending, limit;

  explicit Batch(Arguments& from)
      : tokens(from.ints({kAny, kAny})),
        length(from.ints({rows()})),
        prompt_length(from.ints({rows()})),
        tail(from.ints({rows(), kLongestMatch})),
        pending(from.ints({rows()})),
        limit(from.ints({rows()})) {}

  int64_t rows() const { return tokens.shape[0]; }

  Request request(int64_t row, int64_t width) const {
    auto within = [&](Ints values, int64_t most) { return int32_t(std::clamp<int64_t>(values.data[row], 0, most)); };
    return {tokens.row(row), within(length, tokens.shape[1]), prompt_length.data[row],
            tail.row(row) + kLongestMatch, pending.data[row], within(limit, width)};
  }
};

struct Guides {
  Ints tokens, parents;
  Reals confidence;
  Ints count;

  Guides(Arguments& from, int64_t rows)
      : tokens(from.ints({rows, kAny})),
        parents(from.ints({rows, tokens.shape[1]})),
        confidence(from.reals({rows, tokens.shape[1]})),
        count(from.ints({rows})) {}

  Guide guide(int64_t row) const {
    const int real = std::clamp<int64_t>(count.data[row], 0, tokens.shape[1]);
    return {tokens.row(row), parents.row(row), confidence.row(row), real};
  }
};

// With no guide, a draft depends only on its request. Samples of one prompt often have the same text so far.
class Twins {
 public:
  Twins(const Batch& batch, int64_t width) : batch_(batch), width_(width) {
    size_t slots = 1;
    while (slots < size_t(batch.rows())) slots *= 2;
    latest_.assign(slots, -1);
  }

  // Gives an earlier row with the same request, or this row.
  int64_t first_like(int64_t row) {
    const Request own = batch_.request(row, width_);
    int64_t& other = latest_[hash_tokens(own.end - kPattern, kPattern, latest_.size())];
    if (other < 0 || !same(own, batch_.request(other, width_))) other = row;
    return other;
  }

 private:
  static bool same(const Request& one, const Request& other) {
    return one.length == other.length && one.prompt_length == other.prompt_length && one.pending == other.pending &&
           one.limit == other.limit && std::equal(one.end - kLongestMatch, one.end, other.end - kLongestMatch) &&
           std::equal(one.tokens, one.tokens + one.length, other.tokens);
  }

  const Batch& batch_;
  const int64_t width_;
  std::vector<int64_t> latest_;
};

ffi::Error blend(ffi::RemainingArgs given, ffi::RemainingRets wanted, bool tree, bool echoes, bool own_repeats,
                 bool journal, bool guided, int32_t tables, int32_t recycled) {
  return guarded([&] {
    Arguments arguments(given);
    Settings settings;
    std::memcpy(&settings, arguments.reals({sizeof settings / sizeof(float)}).data, sizeof settings);
    const Sources sources = sources_in(arguments, echoes, own_repeats, journal, tables, recycled);
    const Batch batch(arguments);
    const int64_t rows = batch.rows();
    const auto guides = guided ? std::optional(Guides(arguments, rows)) : std::nullopt;

    Results results(wanted);
    const Ints tokens = results.ints({rows, kAny});
    const int64_t width = tokens.shape[1];
    const Ints parents = results.ints({rows, width});
    const Reals confidence = results.reals({rows, width});
    const Ints source = results.ints({rows, width}), count = results.ints({rows});
    auto each_result = [&](auto work) { work(tokens), work(parents), work(confidence), work(source); };
    each_result([&](auto result) { std::fill_n(result.data, rows * width, 0); });

    thread_local const auto kept = std::make_unique<Grower>();
    Grower& grower = *kept;
    Twins twins(batch, width);
    for (int64_t row = 0; row < rows; row++) {
      const Request request = batch.request(row, width);
      if (request.limit == 0) {
        count.data[row] = 0;
      } else if (const int64_t twin = guided ? row : twins.first_like(row); twin != row) {
        each_result([&](auto result) { std::copy_n(result.row(twin), width, result.row(row)); });
        count.data[row] = count.data[twin];
      } else {
        const Drafted drafted{tokens.row(row), parents.row(row), confidence.row(row), source.row(row)};
        count.data[row] = grower.grow(settings, tree, sources, request, guided ? guides->guide(row) : Guide{}, drafted);
      }
    }
  });
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(specbench_blend, blend,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<bool>("tree").Attr<bool>("echoes")
                                  .Attr<bool>("own_repeats").Attr<bool>("journal").Attr<bool>("guided")
                                  .Attr<int32_t>("tables").Attr<int32_t>("recycled"));
#pragma GCC visibility pop

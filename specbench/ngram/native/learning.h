// Adds text to a table, and leaves it exactly as learning.py does: a token's writes are all planned, then made.
#pragma once

#include "table.h"

constexpr int kSampled = 8;
constexpr int32_t kMaxTotal = 1 << 30;

class Learner {
 public:
  Learner(Table table, int32_t& hand, int32_t& clock, bool evicts_least_recent)
      : table_(table), width_(table.max_ngram()), hand_(hand), clock_(clock), by_recency_(evicts_least_recent) {}

  void learn(const int32_t* text, int64_t start, int64_t end) {
    for (int64_t position = start + 1; position < end; position++) {
      int32_t tail[kLongestContext];
      for (int back = 1; back <= width_; back++) tail[width_ - back] = back <= position ? text[position - back] : 0;
      for (int length = 1; length <= width_; length++)
        table_.make_key(writes_[length - 1].key, tail + width_, length, 0);
      for (int length = 1; length <= width_; length++)
        count(tail + width_, length, text[position], length <= position - start);
      place();
      store();
    }
  }

 private:
  struct Write {
    bool wanted;
    Key key;
    Page page;
    int32_t row;                // where the page is now, or kAbsent
    int32_t victim;             // the row that it takes otherwise
    int32_t *old_way, *new_way;  // the victim's entry in the index, if it has one, and the page's

    bool needs_row() const { return wanted && row == kAbsent; }
  };

  // Plans the context's first page, and the one that holds the token.
  void count(const int32_t* end, int length, int32_t token, bool wanted) {
    Write &first = writes_[length - 1], &spill = writes_[width_ + length - 1];
    first.row = table_.find(first.key);
    first.page = table_.read(first.row);
    const int32_t total = first.page.total, distinct = first.page.distinct;
    const int32_t rank = rank_of(token, first.page, end, length), number = rank / kCells, cell = rank % kCells;
    first.wanted = wanted && total < kMaxTotal;
    spill.wanted = first.wanted && number > 0;
    spill.row = first.row;
    if (number > 0) {
      spill.row = table_.find(table_.make_key(spill.key, end, length, number));
      // A page that is only now opened may be left from before its context was evicted.
      spill.page = table_.read(number * kCells < distinct ? spill.row : kAbsent);
    }

    Page &leaders = first.page, &own = number > 0 ? spill.page : first.page;
    own.tokens[cell] = token;
    const int32_t count = ++own.counts[cell];
    // The token changes places with the first leader that it now beats, which keeps the leaders in order.
    for (int leader = 0; leader < std::min(rank, kCells); leader++) {
      if (leaders.counts[leader] >= count) continue;
      std::swap(leaders.tokens[leader], own.tokens[cell]);
      std::swap(leaders.counts[leader], own.counts[cell]);
      break;
    }
    for (Page* page : {&leaders, &own}) {
      page->total = total + 1;
      page->distinct = distinct + (rank == distinct);
      page->stamp = clock_;
    }
  }

  // Gives the token's rank among its context's cells; if it is new, the first free one.
  int32_t rank_of(int32_t token, const Page& first, const int32_t* end, int length) const {
    const int32_t distinct = std::clamp(first.distinct, 0, kMaxTotal);
    Key key;
    for (int32_t number = 0; number * kCells < distinct; number++) {
      const Page& page = number ? table_.read(table_.find(table_.make_key(key, end, length, number))) : first;
      for (int cell = 0; cell < kCells; cell++)
        if (page.tokens[cell] == token || page.counts[cell] == 0) return std::min(number * kCells + cell, distinct);
    }
    return distinct;
  }

  // A page that has no row takes a free one, or evicts.
  void place() {
    for (Write* write = writes_; write < writes_ + 2 * width_; write++) {
      if (!write->needs_row()) continue;
      write->victim = least_useful();
      hand_ = (uint32_t(hand_) + 1) % table_.size();
      int32_t *old_home = table_.bucket_of(table_.key_at(write->victim)), *home = write->key.bucket;
      write->old_way = std::find(old_home, old_home + table_.ways(), write->victim);
      if (write->old_way == old_home + table_.ways()) write->old_way = nullptr;
      // New pages with one home take its free ways in turn.
      auto shares_home = [home](const Write& other) { return other.needs_row() && other.key.bucket == home; };
      int turn = std::count_if(writes_, write, shares_home), way = 0;
      while (way < table_.ways() - 1 && !(home[way] == kAbsent && turn-- == 0)) way++;
      write->new_way = home + way;
    }
  }

  int32_t least_useful() const {
    int32_t victim = 0;
    int64_t least = INT64_MAX;
    for (int sample = 0; sample < kSampled && least > INT32_MIN; sample++) {
      const int32_t row = (uint32_t(hand_) + sample * (table_.size() / kSampled)) % table_.size();
      const Page& page = table_.page(row);
      int32_t worth = page.total == 0 ? INT32_MIN : by_recency_ ? page.stamp - clock_ : page.total;
      if (std::any_of(writes_, writes_ + 2 * width_, [&](const Write& each) { return each.row == row; }))
        worth = kMaxTotal + 1;
      if (worth < least) {
        least = worth;
        victim = row;
      }
    }
    return victim;
  }

  void store() {
    for (Write* write = writes_; write < writes_ + 2 * width_; write++)
      if (write->needs_row() && write->old_way) *write->old_way = kAbsent;
    for (Write* write = writes_; write < writes_ + 2 * width_; write++) {
      if (!write->wanted) continue;
      const int32_t row = write->needs_row() ? write->victim : write->row;
      if (write->needs_row()) *write->new_way = row;
      table_.page(row) = write->page;
      std::copy_n(write->key.values, width_ + 1, table_.key_at(row));
    }
    clock_++;
  }

  const Table table_;
  const int width_;
  int32_t &hand_, &clock_;
  const bool by_recency_;
  Write writes_[2 * kLongestContext];  // each length's first page, then each length's spilled one
};

// How a multiplication is cut up: its columns into segments, and its pairs into batches.
#pragma once

#include <cstdlib>

#include "problem.h"

namespace mixedq {
namespace {

// A segment's decoded weights (8 or 16 KiB) stay in L1 while a batch uses them, and its integer sums fit 32 bits.
constexpr int64_t kSegmentCols = 128;
// Rows of x that share one decoding. Their sums take 12 KiB of L1.
constexpr int64_t kBatchRows = 96;

// Uninitialised memory, or none if there is none to be had.
template <class T>
struct Buffer {
  T* const items;
  explicit Buffer(int64_t count)
      : items(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T) + 1, 64)))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(items); }
  T& operator[](int64_t index) const { return items[index]; }
};

// The columns from `begin` to `end`, which share a scale. The kernel runs over the whole units that hold them,
// `width` columns from `first`, with zeros for x outside. So a group can have any width.
struct Segment {
  int64_t group, begin, end, first, width;
  int64_t offset;  // the widths of the segments before it
};

// `count` pairs of one expert, from `first` in the sorted order.
struct Batch {
  int64_t expert, first, count;
};

struct Place {
  int64_t pair, batch;
};

struct Plan {
  Buffer<Segment> segments;
  Buffer<Batch> batches;
  Buffer<Place> order;
  int64_t num_segments = 0, total_width = 0, num_batches = 0, num_places = 0;
  Status status = kOutOfMemory;

  Plan(const Weight& weight, const Problem& problem, int64_t batch_pairs)
      : segments(ceil_div(weight.cols, weight.block_cols) + weight.cols / kSegmentCols),
        batches(problem.num_experts + problem.num_pairs / batch_pairs),
        order(problem.num_pairs) {
    if (!segments.items || !batches.items || !order.items) return;
    cut_columns(weight);
    status = sort_pairs(problem, batch_pairs);
  }

  void cut_columns(const Weight& weight) {
    const int64_t whole_units = -unit_cols(weight.bits), cols = weight.cols, block_cols = weight.block_cols;
    // Locals, since a store to a segment might otherwise change any of them.
    Segment* segment = segments.items;
    int64_t offset = 0;
    for (int64_t begin = 0, end, group = 0, group_end = block_cols; begin < cols; begin = end) {
      end = smaller(smaller(group_end, cols), (begin | (kSegmentCols - 1)) + 1);
      const int64_t first = begin & whole_units, width = -(-end & whole_units) - first;
      *segment++ = {group, begin, end, first, width, offset};
      offset += width;
      if (end == group_end) ++group, group_end += block_cols;
    }
    num_segments = segment - segments.items, total_width = offset;
  }

  Status sort_pairs(const Problem& problem, int64_t batch_pairs) {
    const auto expert_of = [&](int64_t pair) { return problem.expert_ids ? problem.expert_ids[pair] : 0; };
    const Buffer<int64_t> next(problem.num_experts);
    if (!next.items) return kOutOfMemory;
    for (int64_t expert = 0; expert < problem.num_experts; ++expert) next[expert] = 0;
    for (int64_t pair = 0; pair < problem.num_pairs; ++pair) {
      if (expert_of(pair) >= problem.num_experts) return kOutOfRange;
      if (expert_of(pair) >= 0) ++next[expert_of(pair)];
    }
    for (int64_t expert = 0; expert < problem.num_experts; ++expert) {
      const int64_t end = num_places + next[expert];
      for (next[expert] = num_places; num_places < end; ++num_batches) {
        batches[num_batches] = {expert, num_places, smaller(batch_pairs, end - num_places)};
        for (int64_t left = batches[num_batches].count; left > 0; --left) order[num_places++].batch = num_batches;
      }
    }
    for (int64_t pair = 0; pair < problem.num_pairs; ++pair) {
      if (expert_of(pair) >= 0) order[next[expert_of(pair)]++].pair = pair;
    }
    return kOk;
  }
};

}  // namespace
}  // namespace mixedq

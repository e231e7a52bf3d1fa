// What a decoding step does between its multiplications. In PyTorch each is a dozen calls on tiny tensors.
// The norm, the rotation and the gate round where vLLM's PyTorch forms do. An isa_*.h is included before this file.
#pragma once

#include <cmath>

#include "../cpu/convert.h"
#include "../cpu/threads.h"

namespace mixedq {

// These four are packed by `vllm_mixedq/host/native_layers.py`. Strides count elements.
struct Norm {
  const void *x, *residual, *weight;
  void *out, *sum;
  int64_t num_tokens, num_heads, size, token_stride, dtype;
  double epsilon;
};

struct Rotation {
  const int64_t* positions;
  const void *cos_sin, *query, *key;
  void *query_out, *key_out;
  int64_t num_tokens, query_size, key_size, query_stride, key_stride, head_size, rotary_size, num_positions, is_neox,
      dtype;
};

struct Gating {
  const void* x;
  void* out;
  int64_t num_tokens, size, dtype;
};

struct Decoding {
  const void *query, *key, *value;
  void *out, *cache;
  const int32_t *block_table, *lengths;
  int64_t num_requests, num_kv_heads, group_size, head_size, query_stride, key_stride, value_stride, table_stride,
      block_size, window, dtype;
  double scale;
};

Status normalize_avx2(const Runtime&, const Norm&);
Status rotate_avx2(const Runtime&, const Rotation&);
Status gate_avx2(const Runtime&, const Gating&);
Status decode_avx2(const Runtime&, const Decoding&);

namespace {

// The caller keeps to these, which bound the buffers on the stack.
constexpr int64_t kLongestRow = 16384, kSmallestHead = 8, kLargestHead = 256, kLargestGroup = 8192;
constexpr int64_t kKeysAtOnce = 32, kKeysAhead = 8, kGatesAtOnce = 512;
// A thread is worth waking for this many values.
constexpr int64_t kValuesPerThread = 1 << 16;

MIXEDQ_INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  MIXEDQ_EACH(lane, kLanes) sum += values[lane];
  return sum;
}

// `count` is a multiple of the lanes.
MIXEDQ_INLINE float sum_of_squares(const float* values, int64_t count) {
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) sums += load<Floats>(values + i) * load<Floats>(values + i);
  return sum_of_lanes(sums);
}

// Within two units in the last place. It is zero below -87, and infinite above 88.
MIXEDQ_INLINE Floats exp_of(Floats x) {
  // x = n ln 2 + rest. The first part of ln 2 has so few bits that its product with n is exact.
  const Ints n = rounded(x * 1.44269504f);
  const Floats rest = x - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;
  // Taylor's series, to the seventh power.
  constexpr float kFactorials[] = {720, 120, 24, 6, 2, 1, 1};
  Floats series = broadcast(1 / 5040.f);
  MIXEDQ_EACH(term, 7) series = fma(series, rest, broadcast(1 / kFactorials[term]));
  const Floats result = series * Floats((Uints(n) + 127) << 23);
  return x < -87 ? Floats{} : x > 88 ? broadcast(INFINITY) : result;
}

template <int64_t kMost>
MIXEDQ_INLINE void round_as(Dtype dtype, float* values, int64_t count) {
  uint16_t narrowed[kMost];
  if (dtype == kFloat32) return;
  narrow(values, count, narrowed, 0, dtype);
  widen(narrowed, 0, dtype, count, values);
}

inline Status normalize(const Runtime& runtime, const Norm& norm) {
  const Dtype dtype = Dtype(norm.dtype);
  const int64_t size = norm.size;
  return for_each_item(runtime, norm.num_tokens * norm.num_heads, kValuesPerThread / size, [&](int64_t row) {
    float values[kLongestRow], other[kLongestRow];
    widen(norm.x, row / norm.num_heads * norm.token_stride + row % norm.num_heads * size, dtype, size, values);
    if (norm.residual) {
      widen(norm.residual, row * size, dtype, size, other);
      for (int64_t i = 0; i < size; ++i) values[i] += other[i];
      narrow(values, size, norm.sum, row * size, dtype);
    }
    const float scale = 1 / std::sqrt(sum_of_squares(values, size) / size + float(norm.epsilon));
    for (int64_t i = 0; i < size; ++i) values[i] *= scale;
    round_as<kLongestRow>(dtype, values, size);
    widen(norm.weight, 0, dtype, size, other);
    for (int64_t i = 0; i < size; ++i) values[i] *= other[i];
    narrow(values, size, norm.out, row * size, dtype);
  });
}

MIXEDQ_INLINE void rotate_head(const Rotation& rotation, const float* cos_sin, float* head) {
  const int64_t half = rotation.rotary_size / 2;
  const int64_t step = rotation.is_neox ? 1 : 2, partner = rotation.is_neox ? half : 1;
  float products[2 * kLargestHead];
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i * step], second = head[i * step + partner], cos = cos_sin[i], sin = cos_sin[half + i];
    products[i] = first * cos, products[half + i] = second * sin;
    products[2 * half + i] = second * cos, products[3 * half + i] = first * sin;
  }
  round_as<2 * kLargestHead>(Dtype(rotation.dtype), products, 4 * half);
  for (int64_t i = 0; i < half; ++i) head[i * step] = products[i] - products[half + i];
  for (int64_t i = 0; i < half; ++i) head[i * step + partner] = products[2 * half + i] + products[3 * half + i];
}

inline Status rotate(const Runtime& runtime, const Rotation& rotation) {
  const Dtype dtype = Dtype(rotation.dtype);
  for (int64_t token = 0; token < rotation.num_tokens; ++token) {
    if (rotation.positions[token] < 0 || rotation.positions[token] >= rotation.num_positions) return kOutOfRange;
  }
  return for_each_item(runtime, rotation.num_tokens, 1 + kValuesPerThread / rotation.query_size, [&](int64_t token) {
    float cos_sin[kLargestHead], head[kLargestHead];
    widen(rotation.cos_sin, rotation.positions[token] * rotation.rotary_size, dtype, rotation.rotary_size, cos_sin);
    const auto rotate_row = [&](const void* from, int64_t stride, int64_t size, void* to) {
      for (int64_t first = 0; first < size; first += rotation.head_size) {
        widen(from, token * stride + first, dtype, rotation.head_size, head);
        rotate_head(rotation, cos_sin, head);
        narrow(head, rotation.head_size, to, token * size + first, dtype);
      }
    };
    rotate_row(rotation.query, rotation.query_stride, rotation.query_size, rotation.query_out);
    rotate_row(rotation.key, rotation.key_stride, rotation.key_size, rotation.key_out);
  });
}

// out = silu(the first half of each row of x) * the second half.
inline Status gate(const Runtime& runtime, const Gating& gating) {
  const Dtype dtype = Dtype(gating.dtype);
  const int64_t size = gating.size, num_parts = ceil_div(size, kGatesAtOnce);
  // A gate costs about as much as 16 values do elsewhere.
  const int64_t grain = kValuesPerThread / (16 * kGatesAtOnce);
  return for_each_item(runtime, gating.num_tokens * num_parts, grain, [&](int64_t item) {
    const int64_t token = item / num_parts, first = item % num_parts * kGatesAtOnce;
    const int64_t count = smaller(kGatesAtOnce, size - first);
    float gates[kGatesAtOnce], ups[kGatesAtOnce];
    widen(gating.x, 2 * token * size + first, dtype, count, gates);
    widen(gating.x, (2 * token + 1) * size + first, dtype, count, ups);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats values = load<Floats>(gates + i);
      store(gates + i, values / (1 + exp_of(-values)));
    }
    round_as<kGatesAtOnce>(dtype, gates, count);
    for (int64_t i = 0; i < count; ++i) gates[i] *= ups[i];
    narrow(gates, count, gating.out, token * size + first, dtype);
  });
}

// One query's softmax so far. Its weights are relative to the best score.
struct Progress {
  float best, total;
};

// A query's scores for `kLanes` entries.
MIXEDQ_INLINE Floats scores_of(const float* query, const float* entries, int64_t size) {
  Ints sums[kLanes] = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats part = load<Floats>(query + i);
    MIXEDQ_EACH(key, kLanes) sums[key] = Ints(fma(part, load<Floats>(entries + key * 2 * size + i), Floats(sums[key])));
  }
  return Floats(joined_lanes(sums, [](Ints first, Ints second) { return Ints(Floats(first) + Floats(second)); }));
}

// Shrink `kVectors` vectors of a weighted sum, and add `count` values to them.
template <int kVectors>
MIXEDQ_INLINE void add_values(const float* weights, const float* values, int64_t count, int64_t stride, float shrink,
                              float* sum) {
  Floats parts[kVectors];
  MIXEDQ_EACH(i, kVectors) parts[i] = load<Floats>(sum + i * kLanes) * shrink;
  for (int64_t key = 0; key < count; ++key, values += stride) {
    MIXEDQ_EACH(i, kVectors) parts[i] = fma(broadcast(weights[key]), load<Floats>(values + i * kLanes), parts[i]);
  }
  MIXEDQ_EACH(i, kVectors) store(sum + i * kLanes, parts[i]);
}

// Take `count` more entries, each a key and then a value, into one query's weighted sum. They are padded to whole lanes.
MIXEDQ_INLINE void attend(const float* query, const float* entries, int64_t count, int64_t size, Progress& progress,
                          float* sum) {
  float weights[kKeysAtOnce], best = progress.best;
  Ints lanes;
  MIXEDQ_EACH(lane, kLanes) lanes[lane] = lane;
  Floats highest = broadcast(best), total = {};
  for (int32_t key = 0; key < count; key += kLanes) {
    const Floats scores =
        lanes < int32_t(count - key) ? scores_of(query, entries + key * 2 * size, size) : broadcast(-INFINITY);
    store(weights + key, scores);
    highest = scores > highest ? scores : highest;
  }
  MIXEDQ_EACH(lane, kLanes) best = highest[lane] > best ? highest[lane] : best;
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats powers = exp_of(load<Floats>(weights + key) - best);
    store(weights + key, powers);
    total += powers;
  }
  const float shrink = exp_of(broadcast(progress.best - best))[0];
  progress = {best, progress.total * shrink + sum_of_lanes(total)};
  int64_t i = 0;
  for (; i + 8 * kLanes <= size; i += 8 * kLanes) {
    add_values<8>(weights, entries + size + i, count, 2 * size, shrink, sum + i);
  }
  for (; i < size; i += kLanes) add_values<1>(weights, entries + size + i, count, 2 * size, shrink, sum + i);
}

// Store each request's one new key and value, and attend to its cache. An item is a request's KV head.
inline Status decode(const Runtime& runtime, const Decoding& step) {
  const Dtype dtype = Dtype(step.dtype);
  const int64_t size = step.head_size, group_values = step.group_size * size;
  const int64_t grain = 1 + kValuesPerThread / (4 * group_values * step.lengths[0]);
  return for_each_item(runtime, step.num_requests * step.num_kv_heads, grain, [&](int64_t item) {
    const int64_t request = item / step.num_kv_heads, head = item % step.num_kv_heads, length = step.lengths[request];
    const auto entry_at = [&](int64_t position) {
      const int64_t block = step.block_table[request * step.table_stride + position / step.block_size];
      return ((block * step.block_size + position % step.block_size) * step.num_kv_heads + head) * 2 * size;
    };
    const auto prefetch_entry = [&](int64_t position) {
      if (position >= length) return;
      const char* entry = static_cast<const char*>(step.cache) + entry_at(position) * size_of(dtype);
      for (int64_t byte = 0; byte < 2 * size * size_of(dtype); byte += 64) __builtin_prefetch(entry + byte);
    };
    const int64_t oldest = step.window ? length - smaller(length, step.window) : 0;
    for (int64_t key = 0; key < kKeysAhead; ++key) prefetch_entry(oldest + key);
    alignas(64) float queries[kLargestGroup], sums[kLargestGroup], entries[kKeysAtOnce * 2 * kLargestHead];
    Progress progress[kLargestGroup / kSmallestHead];
    if (step.key) {
      widen(step.key, request * step.key_stride + head * size, dtype, size, entries);
      widen(step.value, request * step.value_stride + head * size, dtype, size, entries + size);
      narrow(entries, 2 * size, step.cache, entry_at(length - 1), dtype);
    }
    widen(step.query, request * step.query_stride + head * group_values, dtype, group_values, queries);
    for (int64_t i = 0; i < group_values; ++i) queries[i] *= float(step.scale), sums[i] = 0;
    for (int64_t query = 0; query < step.group_size; ++query) progress[query] = {-INFINITY, 0};

    for (int64_t first = oldest; first < length; first += kKeysAtOnce) {
      const int64_t count = smaller(kKeysAtOnce, length - first);
      for (int64_t key = 0; key < count; ++key) {
        // A head's entries lie too far apart for the hardware to prefetch them.
        prefetch_entry(first + key + kKeysAhead);
        widen(step.cache, entry_at(first + key), dtype, 2 * size, entries + key * 2 * size);
      }
      std::memset(entries + count * 2 * size, 0, (round_up(count, kLanes) - count) * 2 * size * sizeof(float));
      for (int64_t query = 0; query < step.group_size; ++query) {
        attend(queries + query * size, entries, count, size, progress[query], sums + query * size);
      }
    }
    for (int64_t query = 0; query < step.group_size; ++query) {
      for (int64_t i = 0; i < size; ++i) sums[query * size + i] /= progress[query].total;
    }
    narrow(sums, group_values, step.out, item * group_values, dtype);
  });
}

}  // namespace
}  // namespace mixedq

// What a decoding step does between its multiplications. In PyTorch each is a dozen calls on tiny tensors.
// The norm and the rotation round where vLLM's PyTorch forms do.
#pragma once

#include <cmath>

#include "../cpu/convert.h"
#include "../cpu/threads.h"

namespace mixedq {

// These three are packed by `vllm_mixedq/host/native_layers.py`. Strides count elements.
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
Status decode_avx2(const Runtime&, const Decoding&);

namespace {

using Floats = float __attribute__((vector_size(32)));
constexpr int64_t kLanes = 8;
// The caller keeps to these, which bound the buffers on the stack.
constexpr int64_t kLongestRow = 16384, kLargestHead = 256, kLargestGroup = 8192;
constexpr int64_t kKeysAtOnce = 32;
// A thread is worth waking for this many values.
constexpr int64_t kValuesPerThread = 1 << 16;

// `count` is a multiple of the lanes.
MIXEDQ_INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats sums = {}, left, right;
  for (int64_t i = 0; i < count; i += kLanes) {
    std::memcpy(&left, a + i, sizeof left);
    std::memcpy(&right, b + i, sizeof right);
    sums += left * right;
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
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
    const float scale = 1 / std::sqrt(dot(values, values, size) / size + float(norm.epsilon));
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

// One query's softmax so far. Its weights are relative to the best score.
struct Progress {
  float best, total;
};

// Take `count` more entries, each a key and then a value, into one query's weighted sum.
MIXEDQ_INLINE void attend(const float* query, const float* entries, int64_t count, int64_t size, Progress& progress,
                          float* sum) {
  float weights[kKeysAtOnce], best = progress.best;
  for (int64_t key = 0; key < count; ++key) {
    weights[key] = dot(query, entries + key * 2 * size, size);
    best = weights[key] > best ? weights[key] : best;
  }
  const float shrink = std::exp(progress.best - best);
  progress = {best, progress.total * shrink};
  for (int64_t key = 0; key < count; ++key) progress.total += weights[key] = std::exp(weights[key] - best);
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats part, value;
    std::memcpy(&part, sum + i, sizeof part);
    part *= shrink;
    for (int64_t key = 0; key < count; ++key) {
      std::memcpy(&value, entries + (key * 2 + 1) * size + i, sizeof value);
      part += weights[key] * value;
    }
    std::memcpy(sum + i, &part, sizeof part);
  }
}

// Store each request's one new key and value, and attend to its cache. An item is a request's KV head.
inline Status decode(const Runtime& runtime, const Decoding& step) {
  const Dtype dtype = Dtype(step.dtype);
  const int64_t size = step.head_size, group_values = step.group_size * size;
  const int64_t grain = 1 + kValuesPerThread / (group_values * step.lengths[0]);
  return for_each_item(runtime, step.num_requests * step.num_kv_heads, grain, [&](int64_t item) {
    const int64_t request = item / step.num_kv_heads, head = item % step.num_kv_heads, length = step.lengths[request];
    const auto entry_at = [&](int64_t position) {
      const int64_t block = step.block_table[request * step.table_stride + position / step.block_size];
      return ((block * step.block_size + position % step.block_size) * step.num_kv_heads + head) * 2 * size;
    };
    float queries[kLargestGroup], sums[kLargestGroup], entries[kKeysAtOnce * 2 * kLargestHead];
    Progress progress[kLargestGroup / kLanes];
    if (step.key) {
      widen(step.key, request * step.key_stride + head * size, dtype, size, entries);
      widen(step.value, request * step.value_stride + head * size, dtype, size, entries + size);
      narrow(entries, 2 * size, step.cache, entry_at(length - 1), dtype);
    }
    widen(step.query, request * step.query_stride + head * group_values, dtype, group_values, queries);
    for (int64_t i = 0; i < group_values; ++i) queries[i] *= float(step.scale), sums[i] = 0;
    for (int64_t query = 0; query < step.group_size; ++query) progress[query] = {-INFINITY, 0};

    for (int64_t first = step.window ? length - smaller(length, step.window) : 0; first < length; first += kKeysAtOnce) {
      const int64_t count = smaller(kKeysAtOnce, length - first);
      for (int64_t key = 0; key < count; ++key) {
        widen(step.cache, entry_at(first + key), dtype, 2 * size, entries + key * 2 * size);
      }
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

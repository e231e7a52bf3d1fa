// Rows of a weight in panels as float32, bit for bit as `decoded_rows` in numerics/weights.py gives them.
#include "plan.h"
#include "planes.h"
#include "threads.h"

namespace mixedq {

MIXEDQ_EXPORT Status mixedq_read_rows(const Runtime* runtime, const Weight* weight, const int64_t* rows, int64_t count,
                                      uint8_t* packed);

namespace {

constexpr int64_t kTaskValues = 1 << 13;

template <int kBits>
int code_at(PackedRow<kBits> row, int64_t position) {
  return row.read(position / 8) >> (position % 8 * 8) & 0xFF;
}

// `values` has the value of each code, before any zero point.
template <int kBits>
void decode_row(const Weight& weight, int64_t row, PackedRow<kBits> codes, const float* values, float* __restrict out) {
  const int64_t num_groups = ceil_div(weight.cols, weight.block_cols);
  // A group's scales and zero points come in runs: one for each panel, or a single one for taller blocks.
  const bool is_by_panel = weight.block_rows == 1;
  const int64_t run = is_by_panel ? kPanelRows : ceil_div(weight.rows, weight.block_rows);
  const int64_t place = is_by_panel ? row % kPanelRows : row / weight.block_rows;
  const int64_t first_run = is_by_panel ? row / kPanelRows * num_groups : 0;
  for (int64_t group = 0, col = 0; group < num_groups; ++group) {
    const int64_t index = is_by_panel ? (first_run + group) * run + place : place * num_groups + group;
    float scale = scale_at(weight.scales, index, weight.scale_dtype);
    if (weight.global_scales) scale *= weight.global_scales[row / (weight.rows / weight.num_global_scales)];
    float zero = weight.exponent_bits ? 0 : 1 << (kBits - 1);
    if (weight.zeros) {
      zero = code_at<kBits>({weight.zeros + (first_run + group) * packed_bytes(run, kBits), run}, place);
    }
    for (const int64_t end = smaller(weight.cols, col + weight.block_cols); col < end; ++col) {
      out[col] = (values[code_at(codes, col)] - zero) * scale;
    }
  }
}

}  // namespace

MIXEDQ_EXPORT Status mixedq_look_up(const Runtime* runtime, const Weight* weight, const int64_t* rows, int64_t count,
                                    float* out) {
  const int64_t cols = weight->cols, row_bytes = packed_bytes(cols, weight->bits);
  const Buffer<uint8_t> packed(count * row_bytes);
  if (!packed.items) return kOutOfMemory;
  if (const Status status = mixedq_read_rows(runtime, weight, rows, count, packed.items)) return status;
  float values[256];
  for (int code = 0; code < 1 << weight->bits; ++code) {
    values[code] = weight->exponent_bits ? float_value(code, weight->bits, weight->exponent_bits) : code;
  }
  return with_width(weight->bits, [&](auto bits) {
    return for_each_item(*runtime, count, ceil_div(kTaskValues, cols), [&](int64_t i) {
      decode_row<bits.value>(*weight, rows[i], {packed.items + i * row_bytes, cols}, values, out + i * cols);
    });
  });
}

}  // namespace mixedq

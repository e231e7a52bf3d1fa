// A whole multiplication, dense or grouped: pack x, then share the batches' panels among the threads.
#pragma once

#include "microkernel.h"
#include "threads.h"

namespace mixedq {
namespace {

// Below this many multiply-adds or packed values, waking another thread costs more than it saves.
constexpr int64_t kTaskProducts = 1 << 16;
constexpr int64_t kTaskValues = 1 << 13;

// A program can have x86 read subnormal numbers as zeros, as `torch.set_flush_denormal` does. Some weights are such.
struct SubnormalsKept {
#ifdef __x86_64__
  static constexpr unsigned kReadAsZeros = 0x40;
  const unsigned before = __builtin_ia32_stmxcsr();
  SubnormalsKept() {
    if (before & kReadAsZeros) __builtin_ia32_ldmxcsr(before & ~kReadAsZeros);
  }
  ~SubnormalsKept() {
    if (before & kReadAsZeros) __builtin_ia32_ldmxcsr(before);
  }
#endif
};

template <class Arithmetic>
struct Gemm {
  using Operand = typename Arithmetic::Operand;

  const Weight& weight;
  const Problem& problem;
  void (*const multiply_panel)(const PanelJob&);
  const float gain;
  // Rows of packed x for each pair. A float32 result needs more than 16 bits of x.
  const int num_digits = Arithmetic::kIsInteger && !problem.rounds_to_int8 && problem.out_dtype == kFloat32 ? 2 : 1;
  const Plan plan{weight, problem, kBatchRows / num_digits};
  const Buffer<Operand> x{plan.num_places * num_digits * plan.total_width};
  const Buffer<Note> notes{plan.num_places * num_digits * plan.num_segments};

  Status run(const Runtime& runtime) const {
    if (plan.status != kOk || !plan.num_places) return plan.status;
    if (!x.items || !notes.items) return kOutOfMemory;
    const int64_t pack_grain = ceil_div(kTaskValues, weight.cols), num_panels = ceil_div(weight.rows, kPanelRows);
    if (const Status status =
            for_each_item(runtime, plan.num_places, pack_grain, [&](int64_t place) { pack(place); })) {
      return status;
    }
    const int64_t grain = ceil_div(kTaskProducts, plan.num_places / plan.num_batches * kPanelRows * weight.cols);
    return for_each_item(runtime, plan.num_batches * num_panels, grain,
                         [&](int64_t item) { multiply(plan.batches[item / num_panels], item % num_panels); });
  }

  Operand* x_of(const Batch& batch) const { return x.items + batch.first * num_digits * plan.total_width; }
  Note* notes_of(const Batch& batch) const { return notes.items + batch.first * num_digits * plan.num_segments; }

  void pack(int64_t place) const {
    const Batch& batch = plan.batches[plan.order[place].batch];
    const int64_t row = (place - batch.first) * num_digits, num_rows = batch.count * num_digits;
    InputRow input{problem, plan.order[place].pair / problem.pairs_per_token * problem.x_stride, 0};
    if (problem.rounds_to_int8) input.int8_scale = int8_scale_of(input, plan);
    for (int64_t first = 0; first < plan.num_segments; first += kLanes) {
      const int count = smaller(kLanes, plan.num_segments - first);
      Note* first_notes = notes_of(batch) + first * num_rows;
      Arithmetic::pack(input, {&plan.segments[first], count, num_digits, x_of(batch), first_notes, row, num_rows});
    }
  }

  void multiply(const Batch& batch, int64_t panel) const {
    [[maybe_unused]] const SubnormalsKept kept;
    PanelSums sums[kBatchRows];
    const int64_t num_rows = batch.count * num_digits;
    std::memset(sums, 0, num_rows * sizeof(PanelSums));
    const PanelUnits units(weight, batch.expert, panel);
    const PanelScales scales(weight, batch.expert, panel);
    multiply_panel({plan, units, scales, weight.zeros != nullptr, x_of(batch), notes_of(batch), num_rows, sums});
    write(batch, panel * kPanelRows, sums);
  }

  void write(const Batch& batch, int64_t first_row, PanelSums* sums) const {
    const int64_t count = smaller(kPanelRows, weight.rows - first_row);
    PanelSums bias = {}, gains;
    if (problem.bias) {
      widen(problem.bias, batch.expert * weight.rows + first_row, problem.out_dtype, count,
            reinterpret_cast<float*>(bias));
    }
    for (Floats& each : gains) each = broadcast(gain);
    if (weight.global_scales) {
      const int64_t run = weight.rows / weight.num_global_scales;
      const float* scale = weight.global_scales + batch.expert * weight.num_global_scales + first_row / run;
      for (int64_t row = 0, left = run - first_row % run; row < count; ++row, --left) {
        if (left == 0) ++scale, left = run;
        gains[row / kLanes][row % kLanes] = gain * *scale;
      }
    }
    for (int64_t i = 0; i < batch.count; ++i, sums += num_digits) {
      const int64_t pair = plan.order[batch.first + i].pair;
      const float pair_scale = problem.pair_scales ? problem.pair_scales[pair] : 1;
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Floats sum = num_digits == 1 ? sums[0][vector] : sums[0][vector] + sums[1][vector];
        sums[0][vector] = fma(sum, gains[vector], bias[vector]) * pair_scale;
      }
      narrow(reinterpret_cast<float*>(sums), count, problem.out, pair * problem.out_stride + first_row,
             problem.out_dtype);
    }
  }
};

template <class Decoder>
Status multiply_with(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  return Gemm<typename Decoder::Arithmetic>{weight, problem, Microkernel<Decoder>::multiply, Decoder::kGain}.run(
      runtime);
}

template <template <int, int> class Decoder>
Status multiply_floats(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  Multiply* const by_exponent_bits[] = {multiply_with<Decoder<6, 2>>, multiply_with<Decoder<6, 3>>,
                                        multiply_with<Decoder<8, 4>>, multiply_with<Decoder<8, 5>>};
  return by_exponent_bits[weight.exponent_bits - 2](runtime, weight, problem);
}

template <class Arithmetic, int kBits>
Status multiply_up_to(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if constexpr (kBits > 2) {
    if (weight.bits < kBits) return multiply_up_to<Arithmetic, kBits - 1>(runtime, weight, problem);
  }
  return multiply_with<IntegerDecoder<Arithmetic, kBits>>(runtime, weight, problem);
}

// A template, so that a form that leaves integers to another compiles none of this.
template <bool kBytes = kMultipliesBytes>
Status multiply_integers(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  const bool is_fp4 = weight.exponent_bits != 0;
  if constexpr (kBytes) {
    // With 16-bit sums, bytes are no faster than words for wider codes.
    constexpr int kWidest = kHasVnni ? 8 : 4;
    using Bytes = ByteArithmetic<(1 << kWidest) - 1>;
    if constexpr (kHasVnni) {
      if (problem.rounds_to_int8 && is_fp4) return multiply_with<Fp4Decoder<Bytes>>(runtime, weight, problem);
    }
    if (problem.rounds_to_int8 && !is_fp4 && weight.bits <= kWidest) {
      return multiply_up_to<Bytes, kWidest>(runtime, weight, problem);
    }
  }
  if (is_fp4) return multiply_with<Fp4Decoder<WordArithmetic>>(runtime, weight, problem);
  return multiply_up_to<WordArithmetic, 8>(runtime, weight, problem);
}

}  // namespace
}  // namespace mixedq

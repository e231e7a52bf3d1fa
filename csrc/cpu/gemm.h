// A whole multiplication, dense or grouped: pack x, then share the batches' panels among the threads.
#pragma once

#include "microkernel.h"
#include "threads.h"

namespace mixedq {
namespace {

// Below this many multiply-adds or packed values, waking another thread costs more than it saves.
constexpr int64_t kTaskProducts = 1 << 16;
constexpr int64_t kTaskValues = 1 << 14;
// With fewer panels than this for each thread, pairs of them are too coarse to share evenly.
constexpr int64_t kPanelsWorthPairing = 8;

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

// A form with `kHasGemv` includes gemv.h, which defines it.
template <class Decoder>
struct Gemv;

// The parts of a multiplication that depend on the decoder. Those of gemv.h are null where it is not used.
struct Microkernels {
  void (*multiply)(const PanelJob& job);
  void (*prepare_one_row)(void* x, int64_t count);
  void (*multiply_one_row)(const PanelJob* jobs, int num_jobs);
};

template <class Arithmetic>
struct Gemm {
  using Operand = typename Arithmetic::Operand;

  const Weight& weight;
  const Problem& problem;
  const Microkernels kernels;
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
    const int64_t mean_count = plan.num_places / plan.num_batches;
    const bool pairs_panels = kHasGemv && mean_count * num_digits == 1 &&
                              plan.num_batches * num_panels >= kPanelsWorthPairing * runtime.num_threads;
    // Where panels are paired, each half of the weight is a stream.
    const int64_t num_items = pairs_panels ? ceil_div(num_panels, 2) : num_panels;
    const int64_t grain = ceil_div(kTaskProducts, mean_count * (pairs_panels ? 2 : 1) * kPanelRows * weight.cols);
    return for_each_item(runtime, plan.num_batches * num_items, grain, [&](int64_t item) {
      [[maybe_unused]] const SubnormalsKept kept;
      const Batch& batch = plan.batches[item / num_items];
      const int64_t first = item % num_items, second = first + num_items;
      if (is_one_row(batch)) return multiply_one_row(batch, first, second < num_panels ? second : first);
      for (int64_t panel = first; panel < num_panels; panel += num_items) multiply(batch, panel);
    });
  }

  bool is_one_row(const Batch& batch) const { return kHasGemv && batch.count * num_digits == 1; }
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
    if (is_one_row(batch)) kernels.prepare_one_row(x_of(batch), plan.total_width);
  }

  MIXEDQ_INLINE PanelJob job_of(const Batch& batch, int64_t panel, int64_t num_rows, PanelSums* sums) const {
    std::memset(sums, 0, num_rows * sizeof(PanelSums));
    const PanelUnits units(weight, batch.expert, panel);
    const bool has_zeros = weight.zeros != nullptr;
    return {plan, units, {weight, batch.expert, panel}, has_zeros, x_of(batch), notes_of(batch), num_rows, sums};
  }

  void multiply(const Batch& batch, int64_t panel) const {
    PanelSums sums[kBatchRows];
    kernels.multiply(job_of(batch, panel, batch.count * num_digits, sums));
    write(batch, panel * kPanelRows, sums);
  }

  // Two panels, or one if they are the same.
  void multiply_one_row(const Batch& batch, int64_t first, int64_t second) const {
    PanelSums sums[2];
    const PanelJob jobs[] = {job_of(batch, first, 1, sums), job_of(batch, second, 1, sums + 1)};
    kernels.multiply_one_row(jobs, first == second ? 1 : 2);
    write(batch, first * kPanelRows, sums);
    if (first != second) write(batch, second * kPanelRows, sums + 1);
  }

  void write(const Batch& batch, int64_t first_row, PanelSums* sums) const {
    const int64_t count = smaller(kPanelRows, weight.rows - first_row);
    PanelSums bias, gains;
    MIXEDQ_EACH(vector, kPanelVectors) {
      bias[vector] = Floats{}, gains[vector] = broadcast(gain);
    }
    if (problem.bias) {
      widen(problem.bias, batch.expert * weight.rows + first_row, problem.out_dtype, count,
            reinterpret_cast<float*>(bias));
    }
    if (weight.global_scales) {
      const int64_t run = weight.rows / weight.num_global_scales;
      const float* scale = weight.global_scales + batch.expert * weight.num_global_scales + first_row / run;
      for (int64_t row = 0, left = run - first_row % run; row < count; ++row, --left) {
        if (left == 0) ++scale, left = run;
        gains[row / kLanes][row % kLanes] = gain * *scale;
      }
    }
    const bool is_usual = count == kPanelRows && problem.out_dtype == kBfloat16;
    for (int64_t i = 0; i < batch.count; ++i, sums += num_digits) {
      const int64_t pair = plan.order[batch.first + i].pair, offset = pair * problem.out_stride + first_row;
      const float pair_scale = problem.pair_scales ? problem.pair_scales[pair] : 1;
      MIXEDQ_EACH(vector, kPanelVectors) {
        const Floats sum = num_digits == 1 ? sums[0][vector] : sums[0][vector] + sums[1][vector];
        const Floats result = fma(sum, gains[vector], bias[vector]) * pair_scale;
        if (is_usual) {
          store(static_cast<uint16_t*>(problem.out) + offset + vector * kLanes, to_words(bfloat16_bits(result)));
        } else {
          sums[0][vector] = result;
        }
      }
      if (!is_usual) narrow(reinterpret_cast<float*>(sums), count, problem.out, offset, problem.out_dtype);
    }
  }
};

template <class Decoder>
Status multiply_with(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  Microkernels kernels{Microkernel<Decoder>::multiply};
  if constexpr (kHasGemv) {
    kernels.prepare_one_row = Gemv<Decoder>::prepare;
    kernels.multiply_one_row = Gemv<Decoder>::multiply;
  }
  return Gemm<typename Decoder::Arithmetic>{weight, problem, kernels, Decoder::kGain}.run(runtime);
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

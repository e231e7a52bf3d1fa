// One row of x times one panel or two, for AVX2. The sums are those of microkernel.h, bit for bit.
//
// A Zen 3 core reads two streams about a quarter faster than one, but only if it turns from one to the other within
// two kilobytes or so. So two panels that lie far apart are multiplied together.
#pragma once

#include "microkernel.h"

namespace mixedq {
namespace {

// A word of x as 256 * high - low, in two signed bytes. Narrow codes then need not be widened to words, which saves
// a fifth of the instructions. The products are the same integers.
template <class Decoder>
struct SplitWords {
  // 16-bit sums take the products of this many columns, two to a sum at each step.
  static constexpr int kRunCols = Decoder::kLargest < 16 ? 32 : 16;
  static constexpr int kUnitCols = unit_cols(Decoder::kBits), kUnitBytes = unit_bytes(Decoder::kBits);
  static_assert(kRunCols / 2 * Decoder::kLargest * 128 <= INT16_MAX);
  static_assert(WordArithmetic::kLargest + 127 <= INT16_MAX);

  // Turn each step's four words into its four high bytes and its four low ones, in the order of the columns.
  static void split(int16_t* x, int64_t count) {
    static constexpr uint8_t kOrder[16] = {1, 5, 3, 7, 0, 4, 2, 6, 9, 13, 11, 15, 8, 12, 10, 14};
    for (int16_t* end = x + count; x < end; x += 2 * kLanes) {
      // The low byte of x + 127, taken from 127, is what 256 times its high byte exceeds x by.
      store(x, permuted((load<Words>(x) + 127) ^ 127, kOrder));
    }
  }

  template <int kCols>
  static MIXEDQ_INLINE void add(const uint8_t* units, const int16_t* x, Ints* sums) {
    constexpr int kSteps = smaller(kCols, kRunCols) / kStepCols, kUnitSteps = kUnitCols / kStepCols, kStrip = 2;
    MIXEDQ_EACH(run, kCols / kStepCols / kSteps)
      MIXEDQ_EACH(strip, kPanelVectors / kStrip) {
        Ints high[kStrip] = {}, low[kStrip] = {};
        x = opaque(x);
        MIXEDQ_EACH(i, kSteps) {
          const int step = run * kSteps + i;
          const uint8_t* unit = units + step / kUnitSteps * kUnitBytes;
          if (strip == 0) prefetch_for_step<Decoder::kBits>(unit, step % kUnitSteps);
          const Ints x_high = broadcast(load<int32_t>(x + step * kStepCols));
          const Ints x_low = broadcast(load<int32_t>(x + step * kStepCols + 2));
          MIXEDQ_EACH(vector, kStrip) {
            const Ints weights =
                Ints(Decoder::bytes(unit + (strip * kStrip + vector) * kVectorBytes, step % kUnitSteps));
            high[vector] = dot_bytes(high[vector], weights, x_high);
            low[vector] = dot_bytes(low[vector], weights, x_low);
          }
        }
        MIXEDQ_EACH(vector, kStrip) {
          Ints& sum = sums[strip * kStrip + vector];
          sum = dot_words(dot_words(sum, high[vector], broadcast(0x1000100)), low[vector], broadcast(-1));
        }
      }
  }
};

template <class Decoder>
struct Gemv {
  using Arithmetic = typename Decoder::Arithmetic;
  using Operand = typename Arithmetic::Operand;
  using Vector = typename Arithmetic::Vector;
  using Sums = Tile<Arithmetic, 1, kPanelVectors>;
  static constexpr int kBits = Decoder::kBits, kUnitCols = unit_cols(kBits), kUnitBytes = unit_bytes(kBits);
  static constexpr bool kIsNarrow = kBits <= 5, kSplitsWords = kIsNarrow && sizeof(Operand) == 2;

  // Call this once on a packed row of x.
  static void prepare(void* x, int64_t count) {
    if constexpr (kSplitsWords) SplitWords<Decoder>::split(static_cast<Operand*>(x), count);
  }

  static void multiply(const PanelJob* jobs, int num_jobs) {
    if constexpr (kIsNarrow) {
      alternate_segments(jobs, num_jobs);
    } else {
      num_jobs == 2 ? alternate_steps<2>(jobs) : alternate_steps<1>(jobs);
    }
  }

  // Integer sums start at what takes the zero points out.
  static MIXEDQ_INLINE void start(Sums& sums, const PanelJob& job, int64_t group, const Note* note) {
    sums.clear();
    if constexpr (Arithmetic::kIsInteger) {
      GroupScales read;
      if (job.has_zeros) job.scales.read_zeros<kBits>(group, read);
      sums.take_out_zeros(0, read, note, job.has_zeros, Decoder::kZero);
    }
  }

  static MIXEDQ_INLINE void finish(Sums& sums, const PanelJob& job, int64_t group, const Note* note) {
    GroupScales read;
    job.scales.read_scales(group, read);
    sums.scale_into(job.sums, 0, read, note);
  }

  template <int kCols>
  static MIXEDQ_INLINE void add_narrow(const uint8_t*& units, const Operand*& x, Vector* sums) {
    constexpr int kBytes = kCols / kUnitCols * kUnitBytes, kUnitSteps = kUnitCols / kStepCols;
    if constexpr (kSplitsWords) {
      SplitWords<Decoder>::template add<kCols>(units, x, sums);
    } else {
      static_assert(kCols <= Arithmetic::kRunCols);
      Vector run[kPanelVectors] = {};
      MIXEDQ_EACH(step, kCols / kStepCols) {
        prefetch_for_step<kBits>(units + step / kUnitSteps * kUnitBytes, step % kUnitSteps);
        Decoder::decode(units + step / kUnitSteps * kUnitBytes, step % kUnitSteps,
                        [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
                          run[vector] = Arithmetic::dot(run[vector], weights, x + step * kStepCols + col);
                        });
      }
      MIXEDQ_EACH(vector, kPanelVectors) {
        sums[vector] = Arithmetic::widened(sums[vector], run[vector]);
      }
    }
    units += kBytes, x += kCols;
  }

  // A segment of narrow codes is short enough to be a turn, so only one panel's sums take registers.
  static __attribute__((noinline)) void alternate_segments(const PanelJob* jobs, int num_jobs) {
    const Plan& plan = jobs->plan;
    const Note* note = jobs->notes;
    for (const Segment *segment = plan.segments.items, *end = segment + plan.num_segments; segment < end;
         ++segment, ++note) {
      const int64_t group = segment->group, first = segment->first, width = segment->width;
      const Operand* const operands = static_cast<const Operand*>(jobs->x) + segment->offset;
      MIXEDQ_EACH(panel, 2) {
        if (panel == num_jobs) break;
        const PanelJob* job = jobs + panel;
        const uint8_t* units = job->units.at<kBits>(first);
        const Operand* x = operands;
        Sums sums;
        start(sums, *job, group, note);
        for (int64_t left = width; left >= 32; left -= 32) add_narrow<32>(units, x, sums.sums[0]);
        if constexpr (kUnitCols == 16) {
          if (width & 16) add_narrow<16>(units, x, sums.sums[0]);
        }
        finish(sums, *job, group, note);
      }
    }
  }

  // The second panel's sums also hide the latency of a floating-point multiply-add.
  template <int kPanels>
  static __attribute__((noinline)) void alternate_steps(const PanelJob* jobs) {
    const Plan& plan = jobs->plan;
    const Operand* x = static_cast<const Operand*>(jobs->x);
    const Note* note = jobs->notes;
    for (const Segment *segment = plan.segments.items, *end = segment + plan.num_segments; segment < end;
         ++segment, ++note) {
      Sums sums[kPanels];
      const uint8_t* units[kPanels];
      MIXEDQ_EACH(panel, kPanels) {
        units[panel] = jobs[panel].units.at<kBits>(segment->first);
        start(sums[panel], jobs[panel], segment->group, note);
      }
      const Operand* const x_end = x + segment->width;
      do {
        MIXEDQ_EACH(step, kUnitCols / kStepCols)
          MIXEDQ_EACH(panel, kPanels) {
            prefetch_for_step<kBits>(units[panel], step);
            Decoder::decode(units[panel] = opaque(units[panel]), step,
                            [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
                              Vector& sum = sums[panel].sums[0][vector];
                              sum = Arithmetic::dot(sum, weights, x + step * kStepCols + col);
                            });
          }
        MIXEDQ_EACH(panel, kPanels) {
          units[panel] += kUnitBytes;
        }
      } while ((x += kUnitCols) < x_end);
      MIXEDQ_EACH(panel, kPanels) {
        finish(sums[panel], jobs[panel], segment->group, note);
      }
    }
  }
};

}  // namespace
}  // namespace mixedq

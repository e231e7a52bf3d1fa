// Any CPU. The compiler maps these 16-byte vectors to SSE2 or NEON.
#include "gemm.h"

namespace mixedq {
namespace {

struct ValueTable {
  float values[256];
  constexpr ValueTable() : values() {
    for (int code = 0; code < 256; ++code) values[code] = e4m3_value(code);
  }
};
constexpr ValueTable kTable;

struct Portable {
  typedef float Vector __attribute__((vector_size(16)));
  static constexpr int kLanes = 4, kTileRows = 4;
  static constexpr float kDecodeGain = 1;

  static Vector broadcast(float value) { return Vector{value, value, value, value}; }
  static Vector fma(Vector a, Vector b, Vector c) { return a * b + c; }

  static void decode_pairs(const uint8_t* codes, Vector& first_col, Vector& second_col) {
    const float* values = kTable.values;
    first_col = Vector{values[codes[0]], values[codes[2]], values[codes[4]], values[codes[6]]};
    second_col = Vector{values[codes[1]], values[codes[3]], values[codes[5]], values[codes[7]]};
  }
};

}  // namespace

Status multiply_portable(const Problem& problem, ParallelFor parallel_for) {
  return Gemm<Float32Simd<Portable>>::run(problem, parallel_for);
}

}  // namespace mixedq

// Which element of each matrix a lane's values are, in an m16n8 `mma`. fragments_against_cute.cpp checks this.
#pragma once

namespace emulator {

struct Place {
  int line, col;
};

// A is [16, k] and B is [8, k]. A lane's values are numbered through its registers, low bits first.
constexpr Place place_in_a(int lane, int value, int per_register) {
  const int reg = value / per_register;
  return {lane / 4 + reg % 2 * 8, (reg / 2 * 4 + lane % 4) * per_register + value % per_register};
}

constexpr Place place_in_b(int lane, int value, int per_register) {
  return {lane / 4, (value / per_register * 4 + lane % 4) * per_register + value % per_register};
}

// The sums are [16, 8].
constexpr Place place_in_sums(int lane, int value) { return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2}; }

}  // namespace emulator

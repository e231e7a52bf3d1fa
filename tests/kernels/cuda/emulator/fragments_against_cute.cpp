// Prints how many of the emulator's fragment positions differ from CuTe's, and how many were compared.
#include <cstdio>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm89.hpp>

#include "fragments.h"

using namespace emulator;

int differing, compared;

// CuTe maps (lane, value) to a column-major index.
template <class Layout, class PlaceOf>
void compare(Layout layout, int lines, PlaceOf place_of) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(layout); ++value, ++compared) {
      const Place place = place_of(lane, value);
      differing += layout(lane, value) != place.line + place.col * lines;
    }
  }
}

template <class Instruction>
void compare_all(int per_register) {
  using Traits = cute::MMA_Traits<Instruction>;
  compare(typename Traits::ALayout{}, 16, [=](int lane, int value) { return place_in_a(lane, value, per_register); });
  compare(typename Traits::BLayout{}, 8, [=](int lane, int value) { return place_in_b(lane, value, per_register); });
  compare(typename Traits::CLayout{}, 16, place_in_sums);
}

int main() {
  compare_all<cute::SM75_16x8x8_F32F16F16F32_TN>(2);
  compare_all<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_all<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_all<cute::SM89_16x8x32_F32E4M3E4M3F32_TN>(4);
  std::printf("%d %d\n", differing, compared);
}

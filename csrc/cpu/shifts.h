// The shifts of a flattened map by each tap of a filter: a load at an offset, masked where it leaves the map.
#pragma once

#include "matrix.h"

namespace ubnet::UBNET_ISA {

class Shifts {
 public:
  Shifts(Index height, Index width, Index kernel)
      : taps(kernel * kernel),
        margin(padded(kernel / 2 * (width + 1))),
        offsets_(taps),
        inside_(1, taps, height * width) {
    clear_padding(inside_[0], taps, height * width);
    for (Index f = 0; f < taps; ++f) {
      const Index down = kernel / 2 - f / kernel, right = kernel / 2 - f % kernel;
      offsets_[f] = down * width + right;
      for (Index y = down, q = 0; y < down + height; ++y) {
        for (Index x = right; x < right + width; ++x) inside_[0][f][q++] = 0 <= y && y < height && 0 <= x && x < width;
      }
    }
  }

  // map[q − f + F / 2] for the positions from q on. There must be `margin` readable floats on either side of the map.
  UBNET_INLINE Vec shifted(const float* map, Index f, Index q) const {
    const Vec values = load(map + q + offsets_[f]);
    return load(inside_[0][f] + q) > 0 ? values : Vec{};
  }

  Index opposite(Index f) const { return taps - 1 - f; }

  const Index taps, margin;

 private:
  Buffer<Index> offsets_;
  const Stack inside_;
};

}  // namespace ubnet::UBNET_ISA

// Tasks over OpenMP's threads, which are PyTorch's own where both use libgomp.
//
// No two tasks add to the same value, and the order of a sum depends on the shapes alone. So the bits of a result
// depend neither on the number of threads nor on which of them took which task.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "memory.h"

namespace ubnet::UBNET_ISA {

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Part `index` of `total` things in `parts` parts that differ by at most one.
inline Range share(Index total, Index parts, Index index) {
  return {total * index / parts, total * (index + 1) / parts};
}

// Block `index` of `total` things in blocks of `size`.
inline Range block(Index total, Index size, Index index) { return {index * size, min(total, (index + 1) * size)}; }

// Calls `body(outer, inner, scratch)` for each pair, in order as threads come free. `body` must not throw.
template <class Body>
void parallel_for(int threads, Index outer, Index inner, Index scratch_floats, const Body& body) {
  // All threads or one: libgomp ends the threads that a smaller team leaves over, and must then start them again.
  if (outer * inner == 1) threads = 1;
  const Stack scratch(threads, 1, scratch_floats);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < outer * inner; ++task) {
#ifdef _OPENMP
    const int thread = omp_get_thread_num();
#else
    const int thread = 0;
#endif
    body(task / inner, task % inner, scratch[thread].data);
  }
}

}  // namespace ubnet::UBNET_ISA

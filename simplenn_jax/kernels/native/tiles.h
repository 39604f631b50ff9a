// A tile of a matrix product: kTileRows rows of up to three vectors, whose sums stay in registers.
#pragma once

SIMPLENN_INLINE Index ceiling(Index count, Index unit) { return (count + unit - 1) / unit; }

SIMPLENN_INLINE Words broadcast(uint32_t word) { return Words{} + static_cast<int32_t>(word); }

inline float* floats(Slot slot, Index count) { return reinterpret_cast<float*>(scratch(slot, count)); }

// Asks for the line so many numbers after `place`, which need not exist. A chunk's arrays have mostly left
// the caches by the time that they are read again, and the processor does not foresee masked loads.
SIMPLENN_INLINE void foresee(const float* place, Index ahead) {
  uintptr_t address = reinterpret_cast<uintptr_t>(place) + ahead * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// sums += left(row) times the vectors at `right`, which lie `step` words apart, for each row.
template <int V, typename Left>
SIMPLENN_INLINE void add_outer_product(Floats (&sums)[kTileRows][V], const uint32_t* right, Left left,
                                       Index step = kLanes) {
  Words vectors[V];
  SIMPLENN_UNROLL
  for (int v = 0; v < V; v++) vectors[v] = (Words)load(right + v * step, kLanes);
  SIMPLENN_UNROLL
  for (int row = 0; row < kTileRows; row++) {
    const Words word = broadcast(left(row));
    SIMPLENN_UNROLL
    for (int v = 0; v < V; v++) sums[row][v] = add_product(sums[row][v], word, vectors[v]);
  }
}

// Cuts channels into panels, and calls visit(first channel, its number of vectors as a type) for each.
template <typename Visit>
SIMPLENN_INLINE void for_panels(Index channels, Visit visit) {
  Index first = 0;
  for (Index left = ceiling(channels, kLanes); left > 0;) {
    // A panel of one vector has too few sums to hide the product's latency, so four make two and two.
    const Index vectors = left == 4 ? 2 : std::min<Index>(left, 3);
    if (vectors == 3) visit(first, std::integral_constant<int, 3>());
    if (vectors == 2) visit(first, std::integral_constant<int, 2>());
    if (vectors == 1) visit(first, std::integral_constant<int, 1>());
    first += vectors * kLanes;
    left -= vectors;
  }
}

SIMPLENN_INLINE void transpose(Words (&square)[kLanes]) {
  SIMPLENN_UNROLL
  for (Index round = 1; round < kLanes; round *= 2) {
    Words next[kLanes];
    SIMPLENN_UNROLL
    for (Index i = 0; i < kLanes; i++)
      next[i] = zipped(square[i / 2], square[i / 2 + kLanes / 2], i % 2 == 1);
    SIMPLENN_UNROLL
    for (Index i = 0; i < kLanes; i++) square[i] = next[i];
  }
}

// Copies the transpose of a square, of which `rows` rows and `columns` columns may be all that there is.
SIMPLENN_INLINE void copy_transposed(const float* from, Index from_step, Index rows, float* to, Index to_step,
                                     Index columns) {
  Words square[kLanes];
  SIMPLENN_UNROLL
  for (Index i = 0; i < kLanes; i++)
    square[i] = i < rows ? (Words)load(from + i * from_step, columns) : Words{};
  transpose(square);
  SIMPLENN_UNROLL
  for (Index i = 0; i < kLanes; i++) {
    if (i < columns) store(to + i * to_step, (Floats)square[i], rows);
  }
}

// Every lane gets all lanes, joined in pairs.
template <typename Join>
SIMPLENN_INLINE Floats over_lanes(Floats values, Join join) {
  SIMPLENN_UNROLL
  for (Index round = 1; round < kLanes; round *= 2) {
    const auto words = (Words)values;
    values = join((Floats)zipped(words, words, false), (Floats)zipped(words, words, true));
  }
  return values;
}

SIMPLENN_INLINE float lane_sum(Floats values) {
  return over_lanes(values, [](Floats a, Floats b) SIMPLENN_INLINED { return a + b; })[0];
}

inline double spin(Index trips) {
  Floats sums[kTileRows][3] = {};
  Words ones = in_order({Floats{} + 1});
  for (Index trip = 0; trip < trips; trip++) {
    SIMPLENN_UNROLL
    for (auto& row : sums) {
      SIMPLENN_UNROLL
      for (Floats& sum : row) {
        sum = add_product(sum, ones, ones);
        __asm__ volatile("" : "+v"(sum), "+v"(ones));  // Keeps the compiler from merging equal sums.
      }
    }
  }
  return 2.0 * kDepth * kLanes * kTileRows * 3 * static_cast<double>(trips);
}

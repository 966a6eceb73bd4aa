// Chooses how a product is run, and how it is cut into tasks.
#pragma once

#include <vector>

#include "multiply.h"

namespace jaxq {

// All that is the same for every task.
Task CommonPart(const Operands& operands, const Options& options, const float* table);

// Rows that meet one matrix, counted over the whole batch. Those from `computed.last` to `end` are
// zeros, like the last one that is computed.
struct Run {
  Index batch;
  Range computed;
  Index end;
};

// A ragged dot gives an expert's rows in several tiles, and pads the last. They become one run, so
// that the expert is decoded once.
std::vector<Run> RunsOf(const Operands& operands);

// How many pieces the inputs, the outputs and the rows are cut into, and how many threads take
// them.
struct Cuts {
  Index parts, columns, bands, workers;
};

Cuts CutsFor(const Operands& operands, const Options& options, Index depth, Index threads);

}  // namespace jaxq

// Chooses how a product is run, and how it is cut into tasks.
#pragma once

#include "multiply.h"

namespace jaxq {

// All that is the same for every task.
Task CommonPart(const Operands& operands, const Options& options, const float* table);

// How many pieces the inputs, the outputs and the rows are cut into, and how many threads take
// them.
struct Cuts {
  Index parts, columns, bands, workers;
};

Cuts CutsFor(const Operands& operands, const Options& options, Index depth, Index threads);

}  // namespace jaxq

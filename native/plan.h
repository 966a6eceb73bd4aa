// Chooses how a product is run, and how it is cut into tasks.
#pragma once

#include <vector>

#include "multiply.h"

namespace jaxq {

// All that is the same for every task.
Task CommonPart(const Operands& operands, const Options& options, const float* table);

// With few rows, rounding the weights would cost more than the dots save.
bool UsesBfloat16Dots(const Operands& operands, const Options& options);

// Whether every weight is an integer times a scale, which a table's entries decide.
bool HasIntegerWeights(const Operands& operands, const Options& options, const float* table);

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

// How many pieces the inputs, the outputs and the rows are cut into.
struct Cuts {
  Index parts, columns, bands;
};

Cuts CutsFor(const Operands& operands, const Options& options, Index depth, Index threads);

// How many threads the products keep busy.
Index WorkersFor(const std::vector<Operands>& products, Index threads);

}  // namespace jaxq

// Runs the products on standard input, each operand in memory of exactly its size, without XLA.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "multiply.h"

using namespace jaxq;

template <class T>
bool Read(T* to, std::size_t count = 1) {
  return std::fread(to, sizeof(T), count, stdin) == count;
}

int main() {
  for (Options options; Read(&options);) {
    Index table_size;
    float table[16];
    if (!Read(&table_size) || !Read(table, table_size)) return 1;
    Operands a;
    std::vector<std::unique_ptr<char[]>> memory;
    for (Array* array : {&a.x, &a.x_scale, &a.x_zero_point, &a.codes, &a.scale, &a.zero_point,
                         &a.offset, &a.tensor_scale, &a.index, &a.table, &a.y}) {
      Index type;
      if (!Read(&type) || !Read(array->shape, 3)) return 1;
      array->type = Type(type);
      const Index bytes = array->size() * SizeOf(array->type);
      array->data = memory.emplace_back(new char[bytes]).get();
      if (!Read(memory.back().get(), bytes)) return 1;
    }
    if (const char* fault = Check(a, options, table_size)) {
      std::fprintf(stderr, "%s\n", fault);
      return 1;
    }
    // Alone on one thread, and then twice in one call on five.
    for (Index count : {1, 5}) {
      std::vector<float> twin(a.y.size());
      std::vector<Operands> products(count > 1 ? 2 : 1, a);
      products.front().y.data = twin.data();
      std::vector<std::thread> threads;
      Multiply(products, options, table, {count, [&](auto job) { threads.emplace_back(job); }});
      for (std::thread& thread : threads) thread.join();
      for (const Operands& each : products) {
        std::fwrite(each.y.data, sizeof(float), twin.size(), stdout);
      }
    }
  }
}

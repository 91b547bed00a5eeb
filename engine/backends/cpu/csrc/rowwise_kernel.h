// How a row-wise kernel is offered to the graph, which then needs no code for that op.
//
// Such a kernel is a function of (context, out, arguments...). The graph checks that each of its
// Rows is as wide as `out`, and that its Vectors have one size, which divides that width.
#pragma once

#include <array>
#include <utility>
#include <variant>

#include "types.h"

namespace kvrelay {

struct KernelContext;

// Arguments that an op may be given or not. If it is not, `data` is null.
struct OptionalRows : Rows {};
struct OptionalVector : Vector {};

// The types that an argument may have.
using RowwiseArgument = std::variant<Rows, OptionalRows, Vector, OptionalVector, float>;

constexpr size_t kMaxRowwiseArguments = 6;

struct RowwiseKernel {
  const char* op;
  size_t count;                                             // of its arguments
  std::array<const char*, kMaxRowwiseArguments> names;      // as in engine/graph/ops/
  std::array<RowwiseArgument, kMaxRowwiseArguments> blank;  // each has its argument's type
  void (*run)(const KernelContext&, Rows out, const RowwiseArgument* arguments);
};

template <auto kernel>
struct RowwiseSignature;

template <class... Types, void (*kernel)(const KernelContext&, Rows, Types...)>
struct RowwiseSignature<kernel> {
  static constexpr size_t kCount = sizeof...(Types);
  static constexpr std::array<RowwiseArgument, kMaxRowwiseArguments> kBlank{Types{}...};

  static void run(const KernelContext& context, Rows out, const RowwiseArgument* arguments) {
    [&]<size_t... i>(std::index_sequence<i...>) {
      kernel(context, out, *std::get_if<Types>(arguments + i)...);
    }(std::index_sequence_for<Types...>{});
  }
};

// Describes `kernel` as the op `op`. `names` are those of its arguments after `out`.
template <auto kernel, class... Names>
constexpr RowwiseKernel rowwise_kernel(const char* op, Names... names) {
  using Signature = RowwiseSignature<kernel>;
  static_assert(sizeof...(names) == Signature::kCount, "every argument needs a name");
  return {op, Signature::kCount, {names...}, Signature::kBlank, Signature::run};
}

}  // namespace kvrelay

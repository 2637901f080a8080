// The bytes that one of torch's CUDA ops moves, and the FLOPs that it does.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <cmath>
#include <regex>

#include "../kernel_size.h"

namespace card {

using Values = c10::ArrayRef<c10::IValue>;

// An expanded dimension is read once.
inline double bytes_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda() || tensor.layout() != at::kStrided || tensor.is_nested()) return 0;
  double bytes = tensor.itemsize();
  for (int64_t axis = 0; axis < tensor.dim(); axis++) {
    if (tensor.stride(axis) != 0 || tensor.size(axis) == 0) bytes *= tensor.size(axis);
  }
  return bytes;
}

inline double bytes_of(const c10::IValue& value) {
  if (value.isTensor()) return bytes_of(value.toTensor());
  double bytes = 0;
  if (value.isList()) {
    for (const c10::IValue& member : value.toListRef()) bytes += bytes_of(member);
  }
  return bytes;
}

inline bool is_on_the_host(const at::Tensor& tensor) {
  return bytes_of(tensor) && tensor.has_storage() && card_is_host_memory(tensor.storage().data());
}

// Of CUDA tensors whose memory is the host's.
inline double host_bytes_of(const c10::IValue& value) {
  if (value.isTensor()) return is_on_the_host(value.toTensor()) ? bytes_of(value) : 0;
  double bytes = 0;
  if (value.isList()) {
    for (const c10::IValue& member : value.toListRef()) bytes += host_bytes_of(member);
  }
  return bytes;
}

// A product reads one factor again for each tile of the other, and nothing caches host memory.
inline double repeated_reads(const at::Tensor& factor, double length_of_the_other) {
  constexpr double TILE = 128;
  return is_on_the_host(factor) ? bytes_of(factor) * std::max(std::ceil(length_of_the_other / TILE) - 1, 0.0) : 0;
}

struct OpSize {
  double bytes = 0, flops = 0, elements = 0;
  Traffic traffic = {};
  bool gathers_from_the_host = false;
  // Its launches depend on offsets that it reads back, which have no values here.
  bool may_launch_nothing = false;
  // Of a convolution, whose number of positions only the result tells.
  at::Tensor filters;
  // What each element of the result adds, for sizes that the arguments alone do not give.
  double flops_per_result = 0, reads_per_result_byte = 0;
  Arithmetic arithmetic = FLOAT_ARITHMETIC;
};

// Worked out once for an op, from its schema.
class OpSizer {
 public:
  explicit OpSizer(const c10::FunctionSchema& schema) : schema_(schema) {
    auto is = [&](const std::regex& names) { return std::regex_match(schema.name(), names); };
    static const std::regex gather("aten::(embedding|index|index_select|gather|take|_embedding_bag(_forward_only)?)"),
        scatter("aten::(_index_put_impl|index_(put|copy|add|fill|reduce)|scatter(_add|_reduce)?|put)_"),
        overwrite("aten::(copy|_foreach_copy|fill|zero|_foreach_zero|normal|uniform|random|bernoulli|exponential)_"),
        product("aten::(mm|bmm|mv|dot|_int_mm|_scaled_mm(_v2)?)"),
        sum_and_product("aten::(addmm|addbmm|baddbmm|addmv|_addmm_activation)_?"),
        grouped("aten::_(scaled_)?grouped_mm(_v2)?"),
        convolution("aten::convolution(_backward)?"),
        attention("aten::_(flash|efficient)_attention_(forward|backward)|aten::_scaled_dot_product_cudnn_attention.*");
    access_ = is(gather) ? GATHERS : is(scatter) ? SCATTERS : is(overwrite) ? OVERWRITES : READS_ALL;
    work_ = is(product) || is(sum_and_product) ? PRODUCT : is(convolution) ? CONVOLUTION : is(attention) ? ATTENTION : OTHER;
    if (is(grouped)) work_ = GROUPED;
    first_factor_ = is(sum_and_product) ? 1 : 0;
    is_backward_ = schema.name().find("backward") != std::string::npos;
  }

  OpSize before(Values arguments) const {
    OpSize size;
    for (size_t index = 0; index < arguments.size(); index++) {
      const c10::Argument& argument = schema_.arguments()[index];
      // An `out` is counted as a result. So is a written argument, unless the op returns nothing.
      if (argument.is_out()) continue;
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      bool is_read = index > 0 || access_ == READS_ALL;
      double bytes = bytes_of(arguments[index]);
      if (is_read) size.bytes += access_ == SCATTERS ? 2 * bytes : bytes;
      if (is_written && schema_.returns().empty()) size.bytes += bytes;
      double host_bytes = host_bytes_of(arguments[index]);
      if (is_read) size.traffic.up += host_bytes;
      if (is_written && schema_.returns().empty()) size.traffic.down += host_bytes;
    }
    bool is_first_on_the_host = access_ != READS_ALL && host_bytes_of(arguments[0]);
    size.gathers_from_the_host = access_ == GATHERS && is_first_on_the_host;
    if (access_ == SCATTERS && is_first_on_the_host) size.traffic.down += size.bytes / 2;
    if (access_ == GATHERS) size.reads_per_result_byte = 1;
    if (work_ == PRODUCT) add_product(arguments, size);
    if (work_ == GROUPED) add_grouped(arguments, size);
    if (work_ == CONVOLUTION) add_convolution(arguments, size);
    if (work_ == ATTENTION) add_attention(arguments, size);
    return size;
  }

  void after(Values results, OpSize& size) const {
    if (access_ == SCATTERS) return;
    for (const c10::IValue& result : results) {
      size.bytes += bytes_of(result) * (1 + size.reads_per_result_byte);
      size.traffic.down += host_bytes_of(result);
    }
    if (!results.empty() && results[0].isTensor() && bytes_of(results[0])) size.elements = results[0].toTensor().numel();
    if (size.gathers_from_the_host) size.traffic.up += bytes_of(results[0]);
    if (size.filters.defined()) size.traffic.up += repeated_reads(size.filters, positions_of(results[0].toTensor()));
    if (size.flops_per_result) size.flops = size.flops_per_result * results[0].toTensor().numel();
  }

 private:
  const c10::IValue& named(Values arguments, const char* name) const {
    return arguments[schema_.argumentIndexWithName(name).value()];
  }

  static double positions_of(const at::Tensor& image) { return image.numel() ? image.numel() / image.size(1) : 0; }

  static Arithmetic arithmetic_of(const at::Tensor& operand, at::Float32Op op) {
    if (operand.itemsize() <= 2) return HALF_ARITHMETIC;
    if (c10::toRealValueType(operand.scalar_type()) == at::kDouble) return DOUBLE_ARITHMETIC;
    bool allows_tf32 = at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
    return allows_tf32 ? TF32_ARITHMETIC : FLOAT_ARITHMETIC;
  }

  void add_product(Values arguments, OpSize& size) const {
    const at::Tensor &left = arguments[first_factor_].toTensor(), &right = arguments[first_factor_ + 1].toTensor();
    size.flops = 2.0 * left.numel() * (right.dim() > 1 ? right.size(-1) : 1);
    size.traffic.up += repeated_reads(left, right.dim() > 1 ? right.size(-1) : 1);
    size.traffic.up += repeated_reads(right, left.dim() > 1 ? left.size(-2) : 1);
    size.arithmetic = arithmetic_of(left, at::Float32Op::MATMUL);
  }

  // At the worst the rows reach as many different groups as they can.
  void add_grouped(Values arguments, OpSize& size) const {
    add_product(arguments, size);
    const at::Tensor &rows = arguments[0].toTensor(), &groups = arguments[1].toTensor();
    size.may_launch_nothing = true;
    if (rows.dim() != 2 || groups.dim() != 3 || rows.size(0) >= groups.size(0)) return;
    double unread = bytes_of(groups) * (1 - double(rows.size(0)) / groups.size(0));
    size.bytes -= unread;
    if (is_on_the_host(groups)) size.traffic.up -= unread;
  }

  // Each element on the side that the weight's first dimension counts meets one whole filter.
  void add_convolution(Values arguments, OpSize& size) const {
    const at::Tensor& weight = named(arguments, "weight").toTensor();
    double per_element = weight.numel() ? 2.0 * weight.numel() / weight.size(0) : 0;
    bool is_transposed = named(arguments, "transposed").toBool();
    if (is_backward_) {
      c10::List<bool> wanted = named(arguments, "output_mask").toBoolList();
      per_element *= int(wanted.get(0)) + int(wanted.get(1));
    }
    if (is_transposed || is_backward_) {
      size.flops = per_element * named(arguments, is_transposed ? "input" : "grad_output").toTensor().numel();
    } else {
      size.flops_per_result = per_element;
    }
    if (is_backward_) size.traffic.up += repeated_reads(weight, positions_of(named(arguments, "input").toTensor()));
    if (!is_backward_) size.filters = weight;
    size.arithmetic = arithmetic_of(weight, at::Float32Op::CONV);
  }

  // Two products forward and five backward, of which a causal mask skips half.
  void add_attention(Values arguments, OpSize& size) const {
    const at::Tensor &query = named(arguments, "query").toTensor(), &key = named(arguments, "key").toTensor();
    bool has_heads_first = schema_.name().find("cudnn") != std::string::npos;
    double keys = key.size(has_heads_first ? -2 : -3);
    for (const char* longest : {"max_k", "max_seqlen_k"}) {
      // Sequences of different lengths are packed into one, and each is taken to be the longest.
      bool is_given = schema_.argumentIndexWithName(longest) && named(arguments, longest).isInt();
      if (is_given && named(arguments, longest).toInt() > 0) keys = named(arguments, longest).toInt();
    }
    bool is_causal = schema_.argumentIndexWithName("is_causal") ? named(arguments, "is_causal").toBool()
                                                                : named(arguments, "custom_mask_type").toInt() != 0;
    // Flash attention's diagonal ends at the last key, so fewer queries than keys skip less.
    bool is_flash = schema_.name().find("flash") != std::string::npos && query.dim() == 4;
    double skipped = !is_causal ? 0 : 0.5 * (is_flash ? std::min(query.size(-3) / std::max(keys, 1.0), 1.0) : 1);
    size.flops = 2.0 * query.numel() * keys * (is_backward_ ? 5 : 2) * (1 - skipped);
    for (const char* name : {"key", "value"}) {
      size.traffic.up += repeated_reads(named(arguments, name).toTensor(), query.size(has_heads_first ? -2 : -3));
    }
    size.arithmetic = query.itemsize() <= 2 ? HALF_ATTENTION_ARITHMETIC : arithmetic_of(query, at::Float32Op::MATMUL);
  }

  c10::FunctionSchema schema_;
  // What the op does with its first argument.
  enum { READS_ALL, GATHERS, SCATTERS, OVERWRITES } access_;
  enum { OTHER, PRODUCT, GROUPED, CONVOLUTION, ATTENTION } work_;
  size_t first_factor_;
  bool is_backward_;
};

}  // namespace card

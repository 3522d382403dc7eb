// A rule looks at one step and at its producer, the step that writes its input. Each element of a
// buffer is written only once, so the fused step can take the place of the later of the two.
#include "compiler/fusion.h"

namespace ssmrt::graph {
namespace {

// One pass of a rule over a program. `uses` is computed before the pass, so it may name a step that
// has since been fused away. No rule matches such a step until the next pass.
struct Sweep {
  Program& program;
  std::vector<Uses> uses;

  template <class Kind>
  Kind* step(int at) const {
    return std::get_if<Kind>(&program.steps[at]);
  }

  // The only step that writes the buffer of `view`. It is null unless the step `reader` is the only
  // one to read that buffer, through exactly `reads` views.
  template <class Kind>
  Kind* producer(const View& view, int reader, size_t reads = 1) const {
    if (!view || program[view].place != Place::kArena) return nullptr;
    const Uses& own = uses[view.buffer];
    const bool is_private = own.writers.size() == 1 && own.readers.size() == reads &&
                            own.readers.front() == reader && own.readers.back() == reader;
    return is_private ? step<Kind>(own.writers[0]) : nullptr;
  }

  void remove_producer(const View& view) { program.steps[uses[view.buffer].writers[0]] = {}; }
};

// The parts of an epilogue as bits, in the order in which they apply: function, scale, combine.
int parts_of(const Epilogue& epilogue) {
  return (epilogue.function != Function::kNone) | (epilogue.scale != 1) << 1 |
         (epilogue.combine != Combine::kNone) << 2;
}

bool only_combines(const PointwiseStep& step, Combine how) {
  return parts_of(step.epilogue) == 4 && step.epilogue.combine == how;
}

// Tries `rule` on a Pointwise step, and again with its operands exchanged if they commute.
template <bool (*kRule)(Sweep&, int, const PointwiseStep&)>
bool either_way(Sweep& sweep, int at) {
  const PointwiseStep* found = sweep.step<PointwiseStep>(at);
  if (!found || found->x_rows) return false;
  PointwiseStep step = *found;
  if (kRule(sweep, at, step)) return true;
  if (parts_of(step.epilogue) != 4) return false;
  std::swap(step.x, step.other);
  return kRule(sweep, at, step);
}

// Fuses the Pointwise step `last` into its producer, if one Epilogue can express both.
template <class Producer>
bool fuse_into_producer(Sweep& sweep, int at, const PointwiseStep& last) {
  const Producer* producer = sweep.producer<Producer>(last.x, at);
  if (!producer || !(producer->y == last.x)) return false;
  if constexpr (std::is_same_v<Producer, LinearStep>) {
    if (producer->tail_y) return false;  // the tail may be read before the fused step
  }
  const int before = parts_of(producer->epilogue), after = parts_of(last.epilogue);
  if (after && before >= (after & -after)) return false;
  Producer merged = *producer;
  if (after & 1) merged.epilogue.function = last.epilogue.function;
  if (after & 2) merged.epilogue.scale = last.epilogue.scale;
  if (after & 4) merged.epilogue.combine = last.epilogue.combine, merged.other = last.other;
  merged.y = last.y;
  sweep.remove_producer(last.x);
  sweep.program.steps[at] = merged;
  return true;
}

// sigmoid(u) * u is SiLU, and relu(u) * relu(u) its square.
bool fuse_activation(Sweep& sweep, int at, const PointwiseStep& product) {
  if (!only_combines(product, Combine::kMultiply)) return false;
  const bool is_square = product.x == product.other;
  const auto* inner = sweep.producer<PointwiseStep>(product.x, at, is_square ? 2 : 1);
  if (!inner || !(inner->y == product.x) || inner->x_rows || parts_of(inner->epilogue) != 1) {
    return false;
  }
  const Function function = inner->epilogue.function;
  const bool is_silu = function == Function::kSigmoid && inner->x == product.other;
  if (!is_silu && !(is_square && function == Function::kRelu)) return false;
  sweep.program.steps[at] =
      PointwiseStep{inner->x, {}, {}, product.y, {is_silu ? Function::kSilu : Function::kRelu2}};
  sweep.remove_producer(product.x);
  return true;
}

// Whether a layer's output can become some columns of a wider layer's, at no cost in memory or
// speed.
bool is_stackable(const Sweep& sweep, const LinearStep& layer) {
  const Program& program = sweep.program;
  const auto is_unshared = [&](const View& weight) {
    return !weight || static_cast<size_t>(weight.buffer) >= sweep.uses.size() ||
           sweep.uses[weight.buffer].readers.size() == 1;
  };
  // Kernels on GPUs want rows that start at multiples of 16 bytes.
  if (program[layer.y].place != Place::kArena || !is_unshared(layer.weight) ||
      !is_unshared(layer.bias) || layer.y.width() * size_of(program[layer.y].type) % 16) {
    return false;
  }
  for (int reader : sweep.uses[layer.y.buffer].readers) {
    const OpStep* call = sweep.step<OpStep>(reader);
    for (size_t port = 0; call && port < call->inputs.size(); ++port) {
      const View& view = call->inputs[port];
      if (view.buffer == layer.y.buffer && !call->takes_strided(port, view)) return false;
    }
  }
  return true;
}

View stack_weights(Program& program, const View& first, const View& second, const Shape& shape) {
  std::vector<WeightPart> parts = program[first].parts;
  parts.insert(parts.end(), program[second].parts.begin(), program[second].parts.end());
  const View both = program.add(Place::kWeight, program[first].type, shape, -1);
  program.buffers.back().parts = std::move(parts);
  return both;
}

void stack_layers(Sweep& sweep, LinearStep& first, const LinearStep& second) {
  Program& program = sweep.program;
  const int64_t offset = first.y.width(), features = offset + second.y.width();
  first.weight = stack_weights(program, first.weight, second.weight, {features, first.x.width()});
  if (first.bias) first.bias = stack_weights(program, first.bias, second.bias, {features});
  first.y.shape = {features};
  program.buffers[first.y.buffer].width = features;
  for (int reader : sweep.uses[second.y.buffer].readers) {
    for_each_view(program.steps[reader], [&](View& view, bool) {
      if (view.buffer == second.y.buffer) view = {first.y.buffer, offset + view.offset, view.shape};
    });
  }
}

// Layers on the same input, such as q, k and v, become one GEMM, in the place of the earlier layer.
bool fuse_siblings(Sweep& sweep, int at) {
  const LinearStep* second = sweep.step<LinearStep>(at);
  if (!second || !is_stackable(sweep, *second)) return false;
  for (int reader : sweep.uses[second->x.buffer].readers) {
    LinearStep* first = reader < at ? sweep.step<LinearStep>(reader) : nullptr;
    if (first && first->x == second->x && !first->bias == !second->bias &&
        sweep.program[first->weight].type == sweep.program[second->weight].type &&
        is_stackable(sweep, *first)) {
      stack_layers(sweep, *first, *second);
      sweep.program.steps[at] = {};
      return true;
    }
  }
  return false;
}

// A GEMM absorbs the copy or Cast after it, by storing its result in that place and type.
bool fuse_store(Sweep& sweep, int at, const PointwiseStep& copy) {
  const LinearStep* layer = sweep.producer<LinearStep>(copy.x, at);
  if (!layer || !copy.epilogue.is_identity()) return false;
  const DType from = sweep.program[layer->x].type, to = sweep.program[copy.y].type;
  return (to == from || (to == DType::kFloat32 && !layer->bias)) &&
         fuse_into_producer<LinearStep>(sweep, at, copy);
}

// A gated layer, activation(one half of the output) * the other half, becomes one GEMM.
bool fuse_gate(Sweep& sweep, int at, const PointwiseStep& gating) {
  const LinearStep* layer = sweep.producer<LinearStep>(gating.x, at, 2);
  if (!layer || gating.other.buffer != gating.x.buffer || !sweep.program.is_whole(layer->y) ||
      !layer->epilogue.is_identity() || sweep.program[layer->weight].type == DType::kUInt8) {
    return false;
  }
  const int64_t features = gating.y.width(), inputs = layer->x.width();
  const auto rows_for = [&](const View& weight, const View& half, int64_t width) {
    return weight ? View{weight.buffer, half.offset * width, {features, width}} : View{};
  };
  LinearStep merged = *layer;
  merged.weight = rows_for(layer->weight, gating.x, inputs);
  merged.bias = rows_for(layer->bias, gating.x, 1);
  merged.second_weight = rows_for(layer->weight, gating.other, inputs);
  merged.second_bias = rows_for(layer->bias, gating.other, 1);
  merged.epilogue = gating.epilogue;
  merged.y = gating.y;
  sweep.remove_producer(gating.x);
  sweep.program.steps[at] = merged;
  return true;
}

bool is_plain_norm(const Program& program, const OpStep& norm) {
  if (!norm.is("RMSNorm") || norm.input("bias")) return false;
  const auto integer = [&](const char* name) { return std::get<int64_t>(norm.attribute(name)); };
  const View x = norm.input("x"), weight = norm.input("weight");
  // The op would validate these when it runs. The fused step does not, so they are checked here.
  const auto is_like_x = [&](const View& view, DType type) {
    return !view || (program[view].type == type && view.shape == x.shape &&
                     program[view].counted_by == program[x].counted_by);
  };
  const bool fits =
      is_like_x(norm.input("residual"), DType::kFloat32) &&
      is_like_x(norm.input("gate"), program[x].type) &&
      (!weight || (program[weight].place == Place::kWeight &&
                   program[weight].type == DType::kFloat32 && weight.shape == x.shape));
  return fits && x.shape.rank() == 1 && !integer("subtract_mean") &&
         (integer("group_size") == 0 || integer("group_size") == x.width()) &&
         !(norm.input("gate") && integer("norm_before_gate"));
}

// An RMSNorm becomes the prologue of the GEMM after it.
bool fuse_norm(Sweep& sweep, int at) {
  LinearStep* layer = sweep.step<LinearStep>(at);
  if (!layer || layer->normalises) return false;
  const View normalised = layer->x;
  const OpStep* norm = sweep.producer<OpStep>(normalised, at);
  if (!norm || !(norm->outputs[0] == normalised) || !is_plain_norm(sweep.program, *norm)) {
    return false;
  }
  const View sum = norm->outputs[1];
  if (sum) {
    const std::vector<int>& readers = sweep.uses[sum.buffer].readers;
    if (!readers.empty() && readers.front() <= at) return false;
  }
  layer->normalises = true;
  layer->eps = std::get<float>(norm->attribute("eps"));
  layer->x = norm->input("x");
  layer->norm_weight = norm->input("weight");
  layer->residual = norm->input("residual");
  layer->gate = norm->input("gate");
  layer->sum = sum;
  sweep.remove_producer(normalised);
  return true;
}

// A QuantizedLinear becomes a Linear step, so that the rules for Linear steps apply to it.
bool fuse_quantized(Sweep& sweep, int at) {
  const OpStep* call = sweep.step<OpStep>(at);
  if (!call || !call->is("QuantizedLinear")) return false;
  LinearStep layer{};
  layer.x = call->input("x");
  layer.weight = call->input("weight");
  layer.bias = call->input("bias");
  layer.y = call->outputs[0];
  // The op would validate these when it runs. The fused step does not, so they are checked here.
  const auto is_weight = [&](const View& view, DType type, const Shape& shape) {
    const Buffer& buffer = sweep.program[view];
    return buffer.place == Place::kWeight && buffer.type == type && view.shape == shape;
  };
  const auto has_bits = [&](int bits) {
    const QuantizedMatrix matrix = QuantizedMatrix::of(layer.y.width(), layer.x.width(), bits);
    return is_weight(layer.weight, DType::kUInt8,
                     {matrix.bands, matrix.blocks, matrix.tile_bytes()});
  };
  if (layer.x.shape.rank() != 1 || layer.x.width() == 0 || !(has_bits(4) || has_bits(8)) ||
      (layer.bias && !is_weight(layer.bias, DType::kFloat32, layer.y.shape))) {
    return false;
  }
  sweep.program.steps[at] = layer;
  return true;
}

// Quantisation keeps a layer's sensitive features, such as dt, as a small unquantised layer: the
// tail. This rule runs it in the same launch as the quantised layer.
bool fuse_tail(Sweep& sweep, int at) {
  const LinearStep* tail = sweep.step<LinearStep>(at);
  const auto is_quantized = [&](const LinearStep& layer) {
    return sweep.program[layer.weight].type == DType::kUInt8;
  };
  if (!tail || is_quantized(*tail)) return false;
  for (int reader : sweep.uses[tail->x.buffer].readers) {
    LinearStep* layer = reader < at ? sweep.step<LinearStep>(reader) : nullptr;
    if (!layer || !is_quantized(*layer) || !(layer->x == tail->x) || layer->tail_y) continue;
    layer->tail_weight = tail->weight;
    layer->tail_bias = tail->bias;
    layer->tail_y = tail->y;
    sweep.program.steps[at] = {};
    return true;
  }
  return false;
}

// A causal convolution becomes the epilogue of the GEMM that writes its input.
bool fuse_convolution(Sweep& sweep, int at) {
  const OpStep* call = sweep.step<OpStep>(at);
  if (!call || !call->is("CausalConv1d")) return false;
  const View x = call->input("x");
  const std::vector<int>& writers = sweep.uses[x.buffer].writers;
  LinearStep* layer = writers.size() == 1 ? sweep.step<LinearStep>(writers[0]) : nullptr;
  if (!layer || layer->convolution) return false;
  if (x.buffer != layer->y.buffer || x.offset < layer->y.offset ||
      x.offset + x.width() > layer->y.offset + layer->y.width()) {
    return false;
  }
  for (const char* name : {"weight", "bias"}) {
    const View view = call->input(name);
    if (view && sweep.program[view].place != Place::kWeight) return false;
  }
  const View state = call->input("state");
  if (writers[0] != at - 1 && state && sweep.program[state].place != Place::kInput) return false;
  int reads = 0;  // a kernel need not store features that only the convolution reads
  for (const Step& step : sweep.program.steps) {
    for_each_view(step, [&](const View& view, bool is_written) {
      reads += !is_written && view.buffer == x.buffer && view.offset < x.offset + x.width() &&
               x.offset < view.offset + view.width();
    });
  }
  if (reads > 1 || sweep.program[x].place != Place::kArena) return false;
  layer->convolution = *call;
  sweep.program.steps[at] = {};
  return true;
}

// With many tokens, the gating of one half of a layer's output by the other half goes with its
// GEMM. Unlike `fuse_gate`, this leaves the GEMM plain, for the kernels that take no epilogue.
bool attach_gating(Sweep& sweep, int at) {
  const PointwiseStep* gating = sweep.step<PointwiseStep>(at);
  if (!gating || gating->x_rows || gating->other.buffer != gating->x.buffer) return false;
  const LinearStep* layer = sweep.producer<LinearStep>(gating->x, at, 2);
  const int64_t half = gating->x.width();
  if (!layer || layer->gating || layer->y.offset != 0 || layer->y.width() != 2 * half ||
      gating->x.offset + gating->other.offset != half || gating->x.offset % half) {
    return false;
  }
  LinearStep merged = *layer;
  merged.gating = *gating;
  sweep.remove_producer(gating->x);
  sweep.program.steps[at] = merged;
  return true;
}

bool holds_only_bf16_values(const Buffer& weight) {
  return std::all_of(weight.parts.begin(), weight.parts.end(), [](const WeightPart& part) {
    if (part.transposed || part.constant->type != DType::kFloat32) return false;
    const auto* bits = static_cast<const uint32_t*>(part.constant->data);
    return std::all_of(bits, bits + part.elements, [](uint32_t u) { return (u & 0xffff) == 0; });
  });
}

// A router multiplies in fp32, but its input is bf16, and so were its weights in most checkpoints.
// Tensor cores then give the same products, and add them up in fp32.
bool narrow_router(Sweep& sweep, int at) {
  Program& program = sweep.program;
  LinearStep* layer = sweep.step<LinearStep>(at);
  const PointwiseStep* cast = layer ? sweep.producer<PointwiseStep>(layer->x, at) : nullptr;
  if (!cast || !cast->epilogue.is_identity() || cast->x_rows || !(cast->y == layer->x) ||
      program[cast->x].type != DType::kBFloat16 || program[cast->x].place == Place::kWeight ||
      program[layer->y].type != DType::kFloat32 || layer->bias ||
      !program.is_whole(layer->weight) || !holds_only_bf16_values(program[layer->weight])) {
    return false;
  }
  const View upcast = layer->x, wide = layer->weight;
  layer->x = {cast->x.buffer, cast->x.offset, upcast.shape};
  layer->weight = program.add(Place::kWeight, DType::kBFloat16, wide.shape, -1);
  program.buffers.back().parts = program[wide].parts;
  sweep.remove_producer(upcast);
  return true;
}

// With many tokens, a 16-bit GEMM absorbs the sum of its output and another branch's.
bool fuse_sum(Sweep& sweep, int at, const PointwiseStep& sum) {
  const Program& program = sweep.program;
  const LinearStep* layer = sweep.producer<LinearStep>(sum.x, at);
  if (!layer || !only_combines(sum, Combine::kAdd) || layer->gating) return false;
  const DType type = program[layer->x].type;
  return size_of(type) == 2 && program[sum.y].type == type && program[sum.other].type == type &&
         program[sum.other].place != Place::kWeight &&
         fuse_into_producer<LinearStep>(sweep, at, sum);
}

// Pads the rows of a layer's output to whole 128-byte cache lines, which a GPU moves fastest. It
// does so only if every reader takes a slice of the row, since those already accept a stride.
bool pad_rows(Sweep& sweep, int at) {
  const LinearStep* layer = sweep.step<LinearStep>(at);
  if (!layer || sweep.program[layer->y].place != Place::kArena) return false;
  Buffer& buffer = sweep.program.buffers[layer->y.buffer];
  const int64_t line = 128 / size_of(buffer.type);
  bool may_pad = buffer.width % line && sweep.uses[layer->y.buffer].writers.size() == 1;
  for (int reader : sweep.uses[layer->y.buffer].readers) {
    for_each_view(sweep.program.steps[reader], [&](const View& view, bool) {
      may_pad &= view.buffer != layer->y.buffer || !sweep.program.is_whole(view);
    });
  }
  if (may_pad) buffer.width += line - buffer.width % line;
  return may_pad;
}

struct Rule {
  const char* name;
  Stage stage;
  bool (*apply)(Sweep& sweep, int at);
};

// The rules run in this order, and rely on it: a layer has no epilogue before `stores`, and no
// second output before `norms`.
constexpr Rule kRules[] = {
    {"activations", Stage::kAny, either_way<fuse_activation>},
    {"chains", Stage::kAny, either_way<fuse_into_producer<PointwiseStep>>},
    {"siblings", Stage::kAny, fuse_siblings},
    {"stores", Stage::kAny, either_way<fuse_store>},
    {"tiles", Stage::kGpuFirst, fuse_quantized},
    {"tails", Stage::kGpuFirst, fuse_tail},
    {"gates", Stage::kFew, either_way<fuse_gate>},
    {"epilogues", Stage::kFew, either_way<fuse_into_producer<LinearStep>>},
    {"norms", Stage::kFew, fuse_norm},
    {"routers", Stage::kGpuMany, narrow_router},
    {"gatings", Stage::kGpuMany, attach_gating},
    {"sums", Stage::kGpuMany, either_way<fuse_sum>},
    {"padding", Stage::kGpuMany, pad_rows},
    {"convolutions", Stage::kGpuLast, fuse_convolution},
};

int sweep_once(Program& program, const Rule& rule) {
  Sweep sweep{program, find_uses(program)};
  int matches = 0;
  for (size_t at = 0; at < program.steps.size(); ++at) {
    matches += rule.apply(sweep, static_cast<int>(at));
  }
  const auto is_empty = [](const Step& step) { return step.index() == 0; };
  program.steps.erase(std::remove_if(program.steps.begin(), program.steps.end(), is_empty),
                      program.steps.end());
  return matches;
}

}  // namespace

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const Rule& rule : kRules) names.push_back(rule.name);
  return names;
}

void fuse(Program& program, Stage stage, const std::set<std::string>& without, RuleCounts& counts) {
  for (const Rule& rule : kRules) {
    if (rule.stage != stage || without.count(rule.name)) continue;
    while (const int matches = sweep_once(program, rule)) counts[rule.name] += matches;
  }
}

}  // namespace ssmrt::graph

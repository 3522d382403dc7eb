// The rule "input_scales": the gate of squeeze-and-excite, which scales each channel of each image,
// joins the 1x1 convolution that reads the gated image.
#include "compiler/module/fusions.h"

namespace ssmrt::module {

bool fuse_input_scale(Sweep& sweep, int at) {
  const ConvStep* conv = sweep.step<ConvStep>(at);
  if (!conv || conv->input_scale || conv->layer->input_norm.is_present ||
      conv->layer->filter.groups != 1 || conv->rows.taps * conv->columns.taps != 1) {
    return false;
  }
  const int writer = sweep.private_writer(conv->x, at);
  const ElementwiseStep* map = sweep.step<ElementwiseStep>(writer);
  for (const auto& [image, gate] : operands_of(map, Opcode::kMultiply)) {
    if (image.type != conv->x.type || gate.type != image.type) continue;
    // A linear layer sees its tokens as one row. Here it must tell one image from the next.
    ConvStep fused = *conv;
    const int64_t batch = gate.distinct_elements() / conv->x.shape[3];
    const int64_t tokens = conv->x.shape[2];
    if (conv->x.shape[0] * conv->x.shape[1] == 1 && batch > 1 && tokens % batch == 0 &&
        conv->y.shape[1] == 1 && conv->y.shape[2] == tokens && conv->columns.stride == 1) {
      for (View* view : {&fused.x, &fused.y, &fused.residual}) {
        if (*view) *view = view->reshaped({batch, 1, tokens / batch, view->shape[3]}).value();
      }
      fused.columns.input = fused.columns.output = tokens / batch;
    }
    const std::optional<View> x = remap(map->y, image, fused.x);
    const std::optional<View> scale = remap(map->y, gate, fused.x);
    if (!x || !scale || scale->strides[1] * (x->shape[1] - 1) != 0 ||
        scale->strides[2] * (x->shape[2] - 1) != 0 || x->shape[1] * x->shape[2] == 1) {
      continue;
    }
    fused.x = *x;
    fused.input_scale = scale->without_axis(1).without_axis(1);
    if (!has_valid_layouts(fused)) continue;
    sweep.replace(at, std::move(fused));
    sweep.remove(writer);
    return true;
  }
  return false;
}

}  // namespace ssmrt::module

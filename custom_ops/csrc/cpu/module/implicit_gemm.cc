// The dense or grouped Conv as a GEMM of its patches with packed panels of weights.
//
// A task owns a block of pixels and some panels. For each block of the depth it takes each panel in
// turn down all the pixels, and meanwhile prefetches the next panel, which in a whole model comes
// from memory. The patches and the unfinished sums stay in the L2 cache. FMA throughput bounds it.
#include <cmath>

#include "cpu/module/conv.h"
#include "cpu/module/layer_norm.h"
#include "cpu/module/microkernel.h"
#include "cpu/module/patches.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The limits of a task. Larger ones are no faster on 2 threads, and balance worse on 8 and 16.
constexpr int64_t kMostTiles = 22, kMostColumns = 512;
// What fetching one input or one weight costs a task, in multiplications. Inputs come from another
// core's cache, and weights are prefetched.
constexpr int64_t kInputCost = 32, kWeightCost = 12;

// A block of a panel that fits the L1 cache leaves the L2 cache's bandwidth to the prefetches,
// which gains 5% with few pixels. With many, AVX-512's wide panels lose as much by storing their
// sums.
int64_t most_depth(int64_t pixels) {
  if (pixels == 1) return 4096;  // long streams, and no sums to keep
  return kLanes < 16 ? 256 : pixels <= 100 ? 128 : 512;
}

// Groups that are narrower than a vector are merged, with zeros for the weights between them.
struct MergedGroups {
  explicit MergedGroups(const Filter& filter) {
    for (int64_t size = 2; size * filter.outputs <= kLanes * filter.groups; ++size) {
      if (filter.groups % size == 0) members = size;
    }
    count = filter.groups / members;
    inputs = filter.inputs / count;
    outputs = filter.outputs / count;
    depth = filter.rows.taps * filter.columns.taps * inputs;
  }

  int64_t members = 1, count, inputs, outputs, depth;
};

class ImplicitGemm {
 public:
  explicit ImplicitGemm(const ConvProblem& problem)
      : problem_(problem),
        op_(problem.op),
        groups_(problem.filter),
        panels_(groups_.depth, groups_.outputs),
        depths_{ceil_div(groups_.depth, kLineFloats),
                ceil_div(groups_.depth, most_depth(problem.pixels))},
        ends_in_registers_(is_applied_in_registers(op_.function) && problem.y.is_matrix() &&
                           (!problem.residual || problem.residual.is_matrix())) {}

  bool run(const Context& context) const {
    const double rows = problem_.pixels + kWeightCost;
    const int64_t threads = useful_threads(
        context, rows * groups_.count * (groups_.depth + 8) * padded(groups_.outputs));
    const auto [tiles, panels] = divide(threads);
    const LayerNorm* norm = groups_.count * panels.parts == 1 ? problem_.norm : nullptr;
    const int64_t per_block = groups_.count * panels.parts;
    parallel_for(context, threads, tiles.parts * per_block,
                 [&, &tiles = tiles, &panels = panels](int64_t task) {
                   const Range pixels = tiles[task / per_block].scaled(kTileRows, problem_.pixels);
                   compute(pixels, task % per_block / panels.parts, panels[task % panels.parts]);
                   if (norm) normalise_rows(*norm, pixels);
                 });
    return norm != nullptr;
  }

 private:
  // The split of tiles of pixels, and of panels, that leaves the busiest thread the least to do.
  // Besides its multiplications, a task pays for fetching each of its inputs and weights.
  std::pair<Split, Split> divide(int64_t threads) const {
    const int64_t tiles = ceil_div(problem_.pixels, kTileRows), panels = panels_.count();
    const int64_t fewest = ceil_div(panels, kMostColumns / kTileColumns);
    std::pair<Split, Split> best;
    double least = INFINITY;
    for (int64_t parts = fewest; parts <= std::min(panels, fewest + threads - 1); ++parts) {
      const Split down = split_evenly(tiles, kMostTiles, groups_.count * parts, threads);
      const double rows = ceil_div(tiles, down.parts) * kTileRows;
      const double columns =
          ceil_div(panels, parts) * static_cast<double>(groups_.outputs) / panels;
      const double cost = ceil_div(down.parts * groups_.count * parts, threads) *
                          (rows * columns + kInputCost * rows + kWeightCost * columns);
      if (cost < least) least = cost, best = {down, {panels, parts}};
    }
    return best;
  }

  Range depth_of(int64_t block) const { return depths_[block].scaled(kLineFloats, groups_.depth); }

  void compute(Range pixels, int64_t group, Range panels) const {
    const float* weights = static_cast<const float*>(op_.packed) + group * panels_.floats();
    const int64_t rows = pixels.size(), blocks = depths_.parts;
    const bool in_place = Patches::are_in_place(op_);
    const int64_t pitch =
        in_place ? 0 : pitch_for(ceil_div(depths_.units, blocks) * kLineFloats + kLanes);
    float* patches = scratch_of_thread(
        Scratch::kTask, rows * (pitch + (blocks > 1 ? panels.size() * kTileColumns : 0)));
    float* partial = patches + rows * pitch;

    for (int64_t block = 0; block < blocks; ++block) {
      const Range depth = depth_of(block);
      const Matrix a = Patches(op_, {group * groups_.inputs, (group + 1) * groups_.inputs}, depth)
                           .read(pixels, patches, pitch);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const Range columns = panels_.columns_of(panel);
        const int64_t first = group * groups_.outputs + columns.begin;
        float* sums = blocks > 1 ? &partial[(panel - panels.begin) * rows * kTileColumns] : nullptr;
        TileProduct product{};
        product.a = a;
        product.b = weights + panels_.offset(columns, depth.begin);
        product.depth = depth.size();
        product.columns = columns.size();
        product.prefetches_a = in_place && panel == panels.begin;
        product.start = block > 0 ? Matrix{sums, kTileColumns}
                                  : Matrix{op_.bias ? op_.bias + first : nullptr, 0};

        // After its last panel, a task fetches the first of the task that this thread takes next.
        const bool wraps = panel + 1 == panels.end && block + 1 < blocks;
        const bool leaves = panel + 1 == panels.end && !wraps;
        const Range next = panels_.columns_of((wraps ? panels.begin : panel + 1) % panels_.count());
        const int64_t next_depth = wraps ? depth.end : leaves ? 0 : depth.begin;
        product.prefetch(weights + panels_.offset(next, next_depth), padded(next.size()), rows);

        if (block + 1 < blocks) {
          product.out = sums;
          product.out_pitch = kTileColumns;
          multiply_tiles(product, rows);
        } else {
          finish(product, pixels, {first, first + columns.size()});
        }
      }
    }
  }

  // Multiplies the last block of the depth, and applies the epilogue.
  void finish(TileProduct& product, Range pixels, Range channels) const {
    if (ends_in_registers_) {
      product.function = op_.function;
      product.out = problem_.y.at(pixels.begin, channels.begin).floats();
      product.out_pitch = problem_.y.pitch();
      if (const Pixels& residual = problem_.residual) {
        product.residual = {residual.at(pixels.begin, channels.begin).floats(), residual.pitch()};
      }
      return multiply_tiles(product, pixels.size());
    }
    alignas(kLineBytes) float sums[2 * kTileRows * kTileColumns];
    product.out_pitch = padded(channels.size());
    for (int64_t pixel = pixels.begin, rows; pixel < pixels.end; pixel += rows) {
      rows = tile_height(pixels.end - pixel);
      rows += tile_height(pixels.end - pixel - rows);
      product.out = sums;
      multiply_tiles(product, rows);
      problem_.finish(sums, product.out_pitch, {pixel, pixel + rows}, channels);
    }
  }

  const ConvProblem& problem_;
  const Conv& op_;
  const MergedGroups groups_;
  const Panels panels_;  // of one group
  const Split depths_;   // in cache lines
  const bool ends_in_registers_;
};

}  // namespace

std::vector<char> pack_panels(const Filter& filter) {
  const MergedGroups groups(filter);
  const Panels panels(groups.depth, groups.outputs);
  const float* weights = filter.weight;
  std::vector<float> merged(groups.members > 1 ? filter.outputs * groups.depth : 0);
  if (groups.members > 1) {
    const int64_t taps = groups.depth / groups.inputs, width = filter.inputs / filter.groups;
    for (int64_t line = 0; line < filter.outputs * taps; ++line) {
      const int64_t member = line / taps / (filter.outputs / filter.groups) % groups.members;
      std::copy_n(weights + line * width, width, &merged[line * groups.inputs + member * width]);
    }
    weights = merged.data();
  }
  std::vector<char> bytes(groups.count * panels.floats() * sizeof(float));
  for (int64_t group = 0; group < groups.count; ++group) {
    panels.pack(weights + group * groups.outputs * groups.depth,
                reinterpret_cast<float*>(bytes.data()) + group * panels.floats());
  }
  return bytes;
}

bool convolve_panels(const ConvProblem& problem, const Context& context) {
  return ImplicitGemm(problem).run(context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// Einsum of two operands, as a batch of GEMMs. Export writes those as MatMul, but other exporters
// do not.
#include "compiler/module/lowering/layers.h"

namespace ssmrt::module {
namespace {

struct Equation {
  std::string a, b, y;
};

bool contains(const std::string& letters, char letter) {
  return letters.find(letter) != std::string::npos;
}

// Absent unless it is like "ab,bc->ac", and each letter is in two terms or all three, once in each.
std::optional<Equation> read_equation(const Node& node) {
  std::string text = node.text("equation", "");
  text.erase(std::remove(text.begin(), text.end(), ' '), text.end());
  const size_t comma = text.find(','), arrow = text.find("->");
  if (node.inputs.size() != 2 || arrow == std::string::npos || comma > arrow) return std::nullopt;
  const Equation terms{text.substr(0, comma), text.substr(comma + 1, arrow - comma - 1),
                       text.substr(arrow + 2)};
  for (const std::string& term : {terms.a, terms.b, terms.y}) {
    for (const char letter : term) {
      if (!std::isalpha(static_cast<unsigned char>(letter)) ||
          term.find(letter) != term.rfind(letter) ||
          std::count(text.begin(), text.end(), letter) < 2) {
        return std::nullopt;
      }
    }
  }
  return terms;
}

Ints positions(const std::string& letters, const std::string& term) {
  Ints axes;
  for (const char letter : letters) axes.push_back(term.find(letter));
  return axes;
}

void lower_einsum(const Site& in) {
  const Equation terms = read_equation(in.node).value();
  in.require(in[0].shape.size() == terms.a.size() && in[1].shape.size() == terms.b.size(),
             "its inputs do not have the axes of its equation");
  std::string batch, rows, columns, summed;
  std::map<char, int64_t> sizes;
  for (const char letter : terms.a + terms.b) {
    if (sizes.count(letter)) continue;
    const bool in_a = contains(terms.a, letter), in_b = contains(terms.b, letter);
    (!in_b ? rows : !in_a ? columns : contains(terms.y, letter) ? batch : summed) += letter;
    const int64_t of_a = in_a ? in[0].shape[terms.a.find(letter)] : 1;
    sizes[letter] = of_a != 1 || !in_b ? of_a : in[1].shape[terms.b.find(letter)];
  }
  const auto shape_of = [&](const std::string& letters) {
    Ints shape;
    for (const char letter : letters) shape.push_back(sizes[letter]);
    return shape;
  };
  const auto matrices = [&](const View& x, const std::string& term, const std::string& first,
                            const std::string& second) {
    const std::string order = batch + first + second;
    return in.build.reshape(
        x.permuted(positions(order, term)).broadcast(shape_of(order)),
        joined(shape_of(batch), {count_of(shape_of(first)), count_of(shape_of(second))}));
  };
  const View y = multiply(in.build, matrices(in[0], terms.a, rows, summed),
                          matrices(in[1], terms.b, summed, columns), 1);
  const std::string order = batch + rows + columns;
  in.define(in.build.reshape(y, shape_of(order)).permuted(positions(terms.y, order)));
}

const char* einsum_declines(const Query& in) {
  return read_equation(in.node) ? nullptr : "it is not a plain product of two tensors";
}

}  // namespace

Operators einsum_operators() {
  return {{"Einsum", lower_einsum, kRealsOnly | kIsHeavy, 0, einsum_declines}};
}

}  // namespace ssmrt::module

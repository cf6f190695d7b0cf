// Reads the table's schemas, and finds operators by name.

#include "farcall/jit/ops/operator_table.h"
#include "farcall/jit/ops/operators.h"

namespace farcall::detail::jit {
namespace {

Value parse_option(std::string_view text) {
  if (text == "None") return {};
  if (text == "False") return false;
  return text.substr(1, text.size() - 2);  // A quoted string.
}

void read_schema(Operator& op) {
  op.name = op.schema.substr(0, op.schema.find('('));
  bool keyword_only = false;
  for (size_t start = op.name.size() + 1; start < op.schema.size();) {
    const std::string_view text =
        op.schema.substr(start, op.schema.find_first_of(",)", start) - start);
    start += text.size() + std::string_view(", ").size();
    if (text == "*") {
      keyword_only = true;
    } else if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      op.parameters.push_back(
          {text.substr(0, equals), keyword_only, parse_option(text.substr(equals + 1))});
    } else {
      op.parameters.push_back({text, keyword_only});
      ++op.operand_count;
    }
  }
}

// Sorted by name, and never destroyed, since threads outlive main().
const std::vector<Operator>& table() {
  static const auto* const sorted = [] {
    auto* all = new std::vector<Operator>(operator_entries());
    for (Operator& op : *all) read_schema(op);
    std::stable_sort(all->begin(), all->end(),
                     [](const Operator& a, const Operator& b) { return a.name < b.name; });
    for (size_t i = 1; i < all->size(); ++i) {
      if ((*all)[i - 1].name == (*all)[i].name) (*all)[i - 1].next_form = &(*all)[i];
    }
    return all;
  }();
  return *sorted;
}

}  // namespace

const Formula* Operator::formula(DType dtype) const {
  for (const Formula& candidate : formulas) {
    if (candidate.dtype == dtype) return &candidate;
  }
  return nullptr;
}

const Operator* find_operator(std::string_view name) {
  const auto found = std::partition_point(table().begin(), table().end(),
                                          [&](const Operator& op) { return op.name < name; });
  return found != table().end() && found->name == name ? &*found : nullptr;
}

const Operator* find_form(std::string_view schema) {
  const Operator* form = find_operator(schema.substr(0, schema.find('(')));
  while (form != nullptr && form->schema != schema) form = form->next_form;
  return form;
}

std::vector<std::string_view> operator_names() {
  std::vector<std::string_view> names;
  for (const Operator& op : table()) {
    if (op.next_form == nullptr) names.push_back(op.name);
  }
  return names;
}

}  // namespace farcall::detail::jit

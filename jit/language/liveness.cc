#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>

#include "farcall/jit/language/flow.h"

namespace farcall::detail::jit {
namespace {

constexpr size_t kMaxLiveValues = 10'000'000;  // Summed over all blocks.

std::vector<BasicBlock> split(const std::vector<Instruction>& code) {
  std::vector<bool> begins(code.size() + 1);
  begins[0] = true;
  for (size_t i = 0; i < code.size(); ++i) {
    if (code[i].jumps()) begins[code[i].number] = true;
    if (code[i].jumps() || !code[i].continues()) begins[i + 1] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<size_t> block_of;
  for (size_t i = 0; i < code.size(); ++i) {
    if (begins[i]) blocks.push_back({i});
    blocks.back().end = i + 1;
    block_of.push_back(blocks.size() - 1);
  }
  for (BasicBlock& block : blocks) {
    const Instruction& last = code[block.end - 1];
    if (last.continues()) block.next = block_of[block.end];  // A program ends with a kReturn.
    if (last.jumps()) block.target = block_of[last.number];
  }
  return blocks;
}

// The blocks that write a register, and those that read it before they do.
struct Mentions {
  std::vector<size_t> writers;
  std::vector<size_t> readers;
};

std::vector<Mentions> find_mentions(const Program& program, const std::vector<BasicBlock>& blocks) {
  std::vector<Mentions> all(program.register_count);
  for (size_t b = 0; b < blocks.size(); ++b) {
    for (size_t i = blocks[b].begin; i < blocks[b].end; ++i) {
      for (const Input input : program.code[i].inputs) {
        if (input.is_constant) continue;
        Mentions& of = all[input.index];
        if (of.writers.empty() || of.writers.back() != b) of.readers.push_back(b);
      }
      for (const Register output : program.code[i].outputs) all[output].writers.push_back(b);
    }
  }
  return all;
}

// Walks back from each read, as far as a write.
void find_live_registers(const Program& program, std::vector<BasicBlock>& blocks) {
  std::vector<std::vector<size_t>> predecessors(blocks.size());
  for (size_t b = 0; b < blocks.size(); ++b) {
    for (const size_t to : {blocks[b].next, blocks[b].target}) {
      if (to != BasicBlock::kNone) predecessors[to].push_back(b);
    }
  }
  std::vector<Mentions> mentions = find_mentions(program, blocks);
  std::vector<size_t> last_written(blocks.size(), SIZE_MAX);
  size_t live_values = 0;
  for (Register r = 0; r < mentions.size(); ++r) {
    for (const size_t b : mentions[r].writers) last_written[b] = r;
    for (std::vector<size_t>& work = mentions[r].readers; !work.empty();) {
      const size_t b = work.back();
      work.pop_back();
      if (!blocks[b].live.empty() && blocks[b].live.back() == r) continue;
      if (++live_values > kMaxLiveValues) {
        const SourcePlace place = program.code[blocks[b].begin].place;
        throw program.error_at(
            place,
            "too many variables are in use across too many branches. Keep them in "
            "a list, or split the script up.");
      }
      blocks[b].live.push_back(r);
      for (const size_t before : predecessors[b]) {
        if (last_written[before] != r) work.push_back(before);
      }
    }
  }
}

const std::vector<Register>& live_at(const std::vector<BasicBlock>& blocks, size_t b) {
  static const std::vector<Register> nothing;
  return b == BasicBlock::kNone ? nothing : blocks[b].live;
}

// `is_live` is all false before and after.
void find_deaths(Program& program, const std::vector<BasicBlock>& blocks, const BasicBlock& block,
                 std::vector<bool>& is_live) {
  const std::vector<Register>& onward = live_at(blocks, block.next);
  const std::vector<Register>& after_jump = live_at(blocks, block.target);
  for (const auto* side : {&onward, &after_jump}) {
    for (const Register r : *side) is_live[r] = true;
  }
  for (size_t i = block.end; i-- > block.begin;) {
    Instruction& it = program.code[i];
    for (const Register output : it.outputs) {
      if (!is_live[output]) it.dead.push_back(output);
    }
    for (const Input input : it.inputs) {
      if (!input.is_constant && !is_live[input.index]) it.dead.push_back(input.index);
    }
    for (const Register output : it.outputs) is_live[output] = false;
    for (const Input input : it.inputs) {
      if (!input.is_constant) is_live[input.index] = true;
    }
  }
  for (const Register r : block.live) is_live[r] = false;

  Instruction& last = program.code[block.end - 1];
  if (!last.jumps()) return;
  last.dead_after_jump = last.dead;
  std::ranges::set_difference(onward, after_jump, std::back_inserter(last.dead_after_jump));
  if (!last.continues()) return;
  std::ranges::set_difference(after_jump, onward, std::back_inserter(last.dead));
}

// From the first to the last moment at which a register holds a value. Instruction i reads at 2i,
// and writes at 2i + 1.
struct Lifetime {
  int64_t first = INT64_MAX;
  int64_t last = -1;

  void include(size_t instruction, int64_t half) {
    const int64_t moment = 2 * static_cast<int64_t>(instruction) + half;
    first = std::min(first, moment);
    last = std::max(last, moment);
  }
};

std::vector<Lifetime> find_lifetimes(const Program& program,
                                     const std::vector<BasicBlock>& blocks) {
  std::vector<Lifetime> all(program.register_count);
  for (const BasicBlock& block : blocks) {
    for (const Register r : block.live) all[r].include(block.begin, 0);
    for (const size_t to : {block.next, block.target}) {
      for (const Register r : live_at(blocks, to)) all[r].include(block.end - 1, 1);
    }
    for (size_t i = block.begin; i < block.end; ++i) {
      for (const Input input : program.code[i].inputs) {
        if (!input.is_constant) all[input.index].include(i, 0);
      }
      for (const Register output : program.code[i].outputs) all[output].include(i, 1);
    }
  }
  return all;
}

void renumber(Instruction& it, const std::vector<Register>& numbers) {
  for (Input& input : it.inputs) {
    if (!input.is_constant) input.index = numbers[input.index];
  }
  // An output may take the register of an input that dies here.
  std::vector<Register> kept;
  std::ranges::sort(it.dead);
  for (Register& output : it.outputs) {
    if (!std::ranges::binary_search(it.dead, output)) kept.push_back(numbers[output]);
    output = numbers[output];
  }
  std::ranges::sort(kept);
  for (auto* dead : {&it.dead, &it.dead_after_jump}) {
    for (Register& r : *dead) r = numbers[r];
    std::erase_if(*dead, [&](Register r) { return std::ranges::binary_search(kept, r); });
  }
}

}  // namespace

std::vector<BasicBlock> find_liveness(Program& program) {
  std::vector<BasicBlock> blocks = split(program.code);
  find_live_registers(program, blocks);
  std::vector<bool> is_live(program.register_count);
  for (const BasicBlock& block : blocks) find_deaths(program, blocks, block, is_live);
  return blocks;
}

void pack_registers(Program& program, const std::vector<BasicBlock>& blocks,
                    const std::vector<Register>& parameters) {
  std::vector<Lifetime> lifetimes = find_lifetimes(program, blocks);
  const auto parameter_count = static_cast<Register>(parameters.size());
  for (Register i = 0; i < parameter_count; ++i) {
    lifetimes[parameters[i]].first = int64_t{i} - parameter_count;
    if (!std::ranges::binary_search(blocks[0].live, parameters[i])) {
      program.unused_parameters.push_back(i);
    }
  }
  std::vector<Register> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](Register r) { return lifetimes[r].first; });

  using Tenancy = std::pair<int64_t, Register>;  // When it ends, and of which register.
  std::priority_queue<Tenancy, std::vector<Tenancy>, std::greater<>> tenancies;
  std::vector<Register> numbers(lifetimes.size());
  for (const Register r : order) {
    if (lifetimes[r].first == INT64_MAX) break;
    numbers[r] = static_cast<Register>(tenancies.size());
    if (!tenancies.empty() && tenancies.top().first < lifetimes[r].first) {
      numbers[r] = tenancies.top().second;
      tenancies.pop();
    }
    tenancies.emplace(lifetimes[r].last, numbers[r]);
  }
  for (Instruction& it : program.code) renumber(it, numbers);
  program.register_count = std::max<size_t>(1, tenancies.size());
}

}  // namespace farcall::detail::jit

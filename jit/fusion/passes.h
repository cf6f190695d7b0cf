#pragma once

#include "farcall/jit/fusion/trace.h"

// Rewrites that leave a trace's results and faults as they are.
namespace farcall::detail::jit {

// Reads of a tensor that holds one constant, or a count, become that constant or count.
void fold_constants(Trace& trace);

// Reads of a tensor that an earlier statement has computed already go to that one.
void merge_common_statements(Trace& trace);

// Where a few elements are gathered from a tensor that is computed for that alone, only those are
// computed.
void gather_before_computing(Trace& trace);

void remove_dead_statements(Trace& trace);

// All of the above.
void simplify(Trace& trace);

}  // namespace farcall::detail::jit

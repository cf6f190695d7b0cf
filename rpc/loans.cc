#include "farcall/rpc/loans.h"

#include <fmt/core.h>

#include "farcall/rpc/call.h"
#include "farcall/rpc/rref_handle.h"
#include "farcall/rpc/worker_state.h"

namespace farcall::detail {
namespace {

constexpr const char* kNoticesService = "farcall.notices";

// Longer would batch more, but keep unwanted values for longer.
constexpr std::chrono::milliseconds kNoticeDelay{2};

}  // namespace

// A loan, as its receiver has it. The message and its uncounted handles share it, and its end is
// the repayment.
class Loans::Debt final : public ReferenceReader, public std::enable_shared_from_this<Debt> {
 public:
  Debt(std::shared_ptr<Loans> loans, int lender, LoanId id)
      : loans_(std::move(loans)), lender_(lender), id_(id) {}

  ~Debt() override {
    loans_->note([&] {
      --loans_->debts_[lender_];
      loans_->notices_[lender_].repaid.emplace_back(id_);
    });
  }

  std::shared_ptr<const Reference> read(Reference::Address address) override {
    std::shared_ptr<WorkerState> worker(loans_->worker_);
    if (address.id > INT64_MAX) throw Error(ErrorKind::kFailed, "a message holds a malformed RRef");
    worker->directory().with_serial(address.owner);  // It throws if there can be no such member.
    auto handle = std::make_shared<RRefHandle>(std::move(worker), address, shared_from_this());
    loans_->note([&] { loans_->notices_[address.owner].to_count.emplace_back(handle); });
    return handle;
  }

 private:
  const std::shared_ptr<Loans> loans_;
  const int lender_;
  const LoanId id_;
};

void Loans::add_services(Services& services) {
  const auto on_notices = [self = weak_from_this(), worker = worker_](
                              const List& to_count, const List& released, const List& repaid) {
    const std::shared_ptr<OwnedValues> owned = std::shared_ptr(worker)->owned();
    const int holder = current_call().caller().serial;
    for (const Value& id : to_count) owned->hold(id.as_int(), holder);
    for (const Value& id : released) owned->release(id.as_int(), holder);
    std::shared_ptr(self)->on_repaid(repaid);
  };
  add_service(services, kNoticesService, on_notices);
}

void Loans::check(const References& references) const {
  const std::shared_ptr<WorkerState> self(worker_);
  for (const auto& reference : references) {
    const WorkerState& holder = RRefHandle::of(*reference).worker();
    if (&holder == self.get()) continue;
    holder.require_usable();
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("worker '{}' cannot send an RRef that worker '{}' holds. Have that one "
                            "send it.",
                            self->agent().self().name, holder.agent().self().name));
  }
}

Lending::LoanId Loans::lend(int borrower, References references) {
  for (const auto& reference : references) {
    auto handle = std::static_pointer_cast<const RRefHandle>(reference);
    if (handle->begins_to_share_creation()) note([&] { lent_unmade_.emplace_back(handle); });
  }
  const std::lock_guard lock(mutex_);
  while (++last_loan_ == 0 || loans_.contains(last_loan_)) continue;
  if (!closed_ && !forgotten_.contains(borrower)) {
    loans_[last_loan_] = {borrower, std::move(references)};
  }
  return last_loan_;
}

std::shared_ptr<ReferenceReader> Loans::borrow(int lender, LoanId loan) {
  const std::lock_guard lock(mutex_);
  ++debts_[lender];
  return std::make_shared<Debt>(shared_from_this(), lender, loan);
}

bool Loans::owes(int gone) const {
  const std::lock_guard lock(mutex_);
  const auto found = debts_.find(gone);
  return found != debts_.end() && found->second != 0;
}

void Loans::forget(const std::vector<int>& gone) {
  if (const auto worker = worker_.lock()) worker->forget(gone);
  decltype(loans_) forgiven;  // Dropped after the lock.
  const std::lock_guard lock(mutex_);
  forgotten_.insert(gone.begin(), gone.end());
  for (auto next = loans_.begin(); next != loans_.end();) {
    const auto loan = next++;
    if (forgotten_.contains(loan->second.borrower)) forgiven.insert(loans_.extract(loan));
  }
}

void Loans::release(Reference::Address address) {
  note([&] { notices_[address.owner].released.emplace_back(address.id); });
}

size_t Loans::unpaid() const {
  const std::lock_guard lock(mutex_);
  return loans_.size();
}

void Loans::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto forgiven = std::pair(std::exchange(loans_, {}), std::exchange(lent_unmade_, {}));
  lock.unlock();
}

template <class Change>
void Loans::note(Change change) {
  if (generation_ != fork_generation()) return;
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    change();
    if (std::exchange(send_is_due_, true)) return;
  }
  if (const auto worker = worker_.lock()) {
    worker->agent().post_after(kNoticeDelay, [self = shared_from_this()] { self->send_notices(); });
  }
}

void Loans::send_notices() {
  std::unique_lock lock(mutex_);
  send_is_due_ = false;
  auto notices = std::exchange(notices_, {});
  const auto lent_unmade = std::exchange(lent_unmade_, {});
  lock.unlock();
  for (auto& [peer, its_notices] : notices) send(peer, std::move(its_notices));
  for (const auto& handle : lent_unmade) handle->share_creation();
}

void Loans::send(int peer, Notices notices) {
  std::vector<std::shared_ptr<RRefHandle>> handles;
  List to_count;
  for (const auto& each : notices.to_count) {
    if (auto handle = each.lock()) {
      to_count.emplace_back(handle->address().id);
      handles.push_back(std::move(handle));
    }
  }
  if (to_count.empty() && notices.released.empty() && notices.repaid.empty()) return;
  const std::shared_ptr<WorkerState> worker = worker_.lock();
  if (!worker) return;
  const Future told =
      call_service(worker->agent(), peer, kNoticesService,
                   {std::move(to_count), std::move(notices.released), std::move(notices.repaid)});
  if (handles.empty()) return;
  // If the call fails the owner is gone, and there is nothing left to protect.
  told.add_callback([handles = std::move(handles)](const Future&) {
    for (const auto& handle : handles) handle->mark_counted();
  });
}

void Loans::on_repaid(const List& loans) {
  std::vector<References> returned;  // Dropped after the lock.
  const std::lock_guard lock(mutex_);
  for (const Value& id : loans) {
    auto loan = loans_.extract(from_value<LoanId>(id));
    if (loan) returned.push_back(std::move(loan.mapped().references));
  }
}

}  // namespace farcall::detail

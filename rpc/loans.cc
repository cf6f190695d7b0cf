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

// A loan, as its receiver has it. Its end is the repayment.
class Loans::Debt {
 public:
  Debt(std::shared_ptr<Loans> loans, int lender, LoanId id)
      : loans_(std::move(loans)), lender_(lender), id_(id) {}
  Debt(const Debt&) = delete;
  Debt& operator=(const Debt&) = delete;

  ~Debt() {
    loans_->note([&] { loans_->notices_[lender_].repaid.emplace_back(id_); });
  }

 private:
  const std::shared_ptr<Loans> loans_;
  const int lender_;
  const LoanId id_;
};

// A debt that will soon be paid. The message and its handles that wait to be counted share it.
class Loans::Borrowing final : public ReferenceReader,
                               public std::enable_shared_from_this<Borrowing> {
 public:
  Borrowing(const std::shared_ptr<Loans>& loans, int lender, LoanId id)
      : loans_(*loans), lender_(lender), debt_(std::make_shared<Debt>(loans, lender, id)) {}

  ~Borrowing() override {
    loans_.note([&] { --loans_.borrowings_[lender_]; });
  }

  const std::shared_ptr<Debt>& debt() const { return debt_; }

  std::shared_ptr<const Reference> read(Reference::Address address) override {
    std::shared_ptr<WorkerState> worker(loans_.worker_);
    if (address.id > INT64_MAX) throw Error(ErrorKind::kFailed, "a message holds a malformed RRef");
    worker->directory().with_serial(address.owner);  // It throws if there can be no such member.
    auto handle = std::make_shared<RRefHandle>(std::move(worker), address, shared_from_this());
    loans_.note([&] { loans_.notices_[address.owner].to_count.emplace_back(handle); });
    return handle;
  }

 private:
  Loans& loans_;  // Which the debt keeps.
  const int lender_;
  const std::shared_ptr<Debt> debt_;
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
  ++borrowings_[lender];
  return std::make_shared<Borrowing>(shared_from_this(), lender, loan);
}

bool Loans::owes(int gone) const {
  const std::lock_guard lock(mutex_);
  const auto found = borrowings_.find(gone);
  return found != borrowings_.end() && found->second != 0;
}

void Loans::forget(const std::vector<int>& gone) {
  if (const auto worker = worker_.lock()) worker->forget(gone);
  decltype(loans_) forgiven;  // Dropped after the lock.
  decltype(uncountable_) ownerless;
  std::unique_lock lock(mutex_);
  for (const int peer : gone) {
    forgotten_.insert(peer);
    ownerless.insert(uncountable_.extract(peer));
  }
  for (auto next = loans_.begin(); next != loans_.end();) {
    const auto loan = next++;
    if (forgotten_.contains(loan->second.borrower)) forgiven.insert(loans_.extract(loan));
  }
  lock.unlock();
  for (const auto& [owner, handles] : ownerless) {
    for (const auto& each : handles) {
      if (const auto handle = each.lock()) handle->mark_counted();
    }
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
  told.add_callback(
      [self = shared_from_this(), peer, handles = std::move(handles)](const Future& done) {
        if (done.error()) return self->on_uncountable(peer, handles);
        for (const auto& handle : handles) handle->mark_counted();
      });
}

// Perhaps only the link has broken, and then others may still get the value through these handles.
// So they keep their debts until the owner is known to be gone, but nobody is to wait for that.
void Loans::on_uncountable(int owner, const std::vector<std::shared_ptr<RRefHandle>>& handles) {
  for (const auto& handle : handles) {
    handle->set_debt(std::static_pointer_cast<Borrowing>(handle->debt())->debt());
  }
  {
    const std::lock_guard lock(mutex_);
    if (!closed_ && !forgotten_.contains(owner)) {
      auto& waiting = uncountable_[owner];
      if (waiting.size() == waiting.capacity())
        std::erase_if(waiting, [](const auto& each) { return each.expired(); });
      waiting.insert(waiting.end(), handles.begin(), handles.end());
      return;
    }
  }
  for (const auto& handle : handles) handle->mark_counted();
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

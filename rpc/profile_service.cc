#include "farcall/rpc/profile_service.h"

#include <fmt/core.h>

#include "farcall/core/log.h"

namespace farcall::detail {
namespace {

constexpr const char* kProfileService = "farcall.profile";
constexpr std::chrono::seconds kFetchPatience{5};

// The name travels beside the text, since JSON would mend one that is not UTF-8.
Future exchange(Agent& agent, int rank, const jit::Profile& news) {
  return call_service(agent, rank, kProfileService,
                      {Bytes{news.name.text}, jit::write_profile(news)});
}

}  // namespace

void add_profile_service(Services& services) {
  add_service(
      services, kProfileService,
      [folder = jit::ProfileFolder::of_this_user()](const Bytes& name, const std::string& text) {
        jit::Profile news = jit::read_profile(text);
        news.name.text = name.data;
        return jit::write_profile(jit::exchange_profile(folder, news));
      });
}

jit::ProfileMirror mirror_profiles(const std::shared_ptr<Agent>& agent, int own_rank,
                                   const std::vector<int>& ranks) {
  std::vector<Future> answers;
  for (const jit::ProfileName& name : jit::profiles_of_this_job(own_rank)) {
    for (const int rank : ranks) answers.push_back(exchange(*agent, rank, {name}));
  }
  jit::ProfileMirror mirror{{}, [weak = std::weak_ptr(agent), ranks](const jit::Profile& news) {
                              const std::shared_ptr<Agent> living = weak.lock();
                              for (size_t i = 0; living && i < ranks.size(); ++i)
                                exchange(*living, ranks[i], news);
                            }};
  const Deadline deadline = deadline_after(kFetchPatience);
  for (const Future& answer : answers) {
    if (!answer.wait_until(deadline)) answer.cancel();
    try {
      mirror.fetched.push_back(jit::read_profile(answer.value().as_string()));
    } catch (const Error& error) {
      log_warning(fmt::format("a compile worker has not sent its shape profile: {}", error.what()));
    }
  }
  return mirror;
}

}  // namespace farcall::detail

target_sources(farcall_jit PRIVATE
  plan.cc plan_table.cc progression.cc sample.cc segments.cc stage_requests.cc trial.cc variants.cc)

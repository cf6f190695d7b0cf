target_sources(farcall_jit PRIVATE
  dynamism.cc fixed.cc known_variants.cc plan.cc plan_table.cc planner.cc progression.cc sample.cc
  segments.cc stage_requests.cc trial.cc variants.cc)

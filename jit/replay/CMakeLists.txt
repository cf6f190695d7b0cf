target_sources(farcall_jit PRIVATE
  compile_record.cc job_saver.cc replay.cc trace_json.cc trace_text.cc)
target_compile_definitions(farcall_jit PRIVATE FARCALL_VERSION="${PROJECT_VERSION}")

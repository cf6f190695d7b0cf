target_sources(farcall_jit PRIVATE file_lock.cc json.cc user_files.cc whole_file.cc)

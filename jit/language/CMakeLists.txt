add_library(farcall_language OBJECT
  expression_parser.cc globals.cc graph.cc interpreter.cc lexer.cc lowering.cc parser.cc
  signature.cc source_error.cc token_reader.cc)
target_link_libraries(farcall_language PUBLIC farcall_core farcall::fmt)

farcall_add_part(jit
  SOURCES
    # Operators.
    apply.cc convert.cc loop.cc operator_index.cc operator_table.cc operators.cc overload.cc type.cc
    typing.cc
    # From text to a graph.
    expression_parser.cc globals.cc graph.cc lexer.cc lowering.cc parser.cc signature.cc
    source_error.cc token_reader.cc
    # From a graph to machine code.
    c_compiler.cc c_generator.cc child_process.cc compile_job.cc compiler.cc digest.cc fusion.cc
    kernel_cache.cc memory_file.cc target.cc whole_file.cc
    # Running it.
    fused_executable.cc interpreter.cc library.cc progression.cc script_function.cc stage_check.cc
    variants.cc
  USES farcall_core farcall::fmt farcall::sodium)

# The loops over elements are vectorised, and must round and wrap as generated kernels do.
set_source_files_properties(convert.cc operator_table.cc PROPERTIES COMPILE_OPTIONS
  "-ftree-vectorize;-fopenmp-simd;-ffp-contract=off;-fwrapv;-fno-math-errno;-fno-trapping-math")

# Every generated kernel opens with the text of scalar_math.h.
file(READ scalar_math.h scalar_math)
file(CONFIGURE OUTPUT scalar_math_text.inc CONTENT "R\"text(@scalar_math@)text\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS scalar_math.h)
target_include_directories(farcall_jit PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

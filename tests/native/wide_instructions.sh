#!/bin/sh
# wide_instructions.sh OBJDUMP LIBRARY: fails if code that any processor may run uses AVX.
"$1" --disassemble --no-show-raw-insn "$2" | awk '
  /^[0-9a-f]+ <.*>:$/ { name = $2 }
  $2 ~ /^v/ || /%[yz]mm/ {
    if (name ~ /N_AVX[23]/) wide++
    else if (!reported[name]++) { print "AVX in " name; leaks++ }
  }
  END {
    if (!wide) print "found no AVX kernels"
    exit leaks || !wide
  }'

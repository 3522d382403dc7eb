// Checks for the C programs. A check that fails ends the program with the call's text.
#pragma once

#include <ssmrt/ssmrt.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(wanted, call) expect(wanted, call, #call)
#define OK(call) EXPECT(SSMRT_OK, call)
#define REFUSED(call) EXPECT(SSMRT_INVALID_ARGUMENT, call)

static void expect(int64_t wanted, int64_t found, const char* call) {
  if (found == wanted) return;
  fprintf(stderr, "%s gave %lld, not %lld; last error: %s\n", call, (long long)found,
          (long long)wanted, ssmrt_last_error());
  exit(1);
}

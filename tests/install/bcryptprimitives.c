// The one function that Python packages written in Rust need, and that Wine 8.0 lacks.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void* buffer, ULONG size);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* buffer, SIZE_T size) {
  return SystemFunction036(buffer, (ULONG)size);
}

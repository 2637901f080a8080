// Finds a driver call by name, for libraries that do not link against the driver. And the driver's calls that
// are the runtime's under another name.
#include <dlfcn.h>

#include "card.h"

namespace card {

namespace {

// Only the runtime has a last error.
CUresult as_the_drivers(cudaError_t code) {
  if (code) cudaGetLastError();
  return CUresult(code);
}

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return as_the_drivers(cudaStreamCreateWithFlags(handle, flags));
}

CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  return as_the_drivers(cudaHostRegister(address, size, flags));
}

CUresult cuMemHostUnregister(void* address) { return as_the_drivers(cudaHostUnregister(address)); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* on_device, void* address, unsigned flags) {
  return as_the_drivers(cudaHostGetDevicePointer(reinterpret_cast<void**>(on_device), address, flags));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return as_the_drivers(cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  // The headers give the newest version of a call its plain name.
  for (const char* suffix : {"", "_v2", "_v3", "_v4"}) {
    if ((*function = dlsym(RTLD_DEFAULT, (std::string(name) + suffix).c_str()))) break;
  }
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, cudaDriverEntryPointQueryResult* status) {
  auto* driver_status = reinterpret_cast<CUdriverProcAddressQueryResult*>(status);
  return cudaError_t(cuGetProcAddress(name, function, version, flags, driver_status));
}

}  // extern "C"
}  // namespace card

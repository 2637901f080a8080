// Loading compiled kernels, and questions about them. The card never reads their code.
#include <cstring>

#include "card.h"

namespace card {
namespace {

constexpr int REGISTERS_PER_THREAD = 32, BLOCKS_PER_MULTIPROCESSOR = 2;

CUresult load_module(CUmodule* module) {
  *module = reinterpret_cast<CUmodule>(&immortal<char, struct AnyModule>());
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuModuleLoad(CUmodule* module, const char*) { return load_module(module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return load_module(module); }
CUresult cuModuleLoadDataEx(CUmodule* module, const void*, unsigned, CUjit_option*, void**) { return load_module(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute kind, CUfunction) {
  *value = 0;
  if (kind == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (kind == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = REGISTERS_PER_THREAD;
  return CUDA_SUCCESS;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = REGISTERS_PER_THREAD;
  attributes->binaryVersion = attributes->ptxVersion = figures().binary_version;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return cudaSuccess;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return CUDA_SUCCESS;
}

NOTHING_TO_DO(cuModuleUnload) NOTHING_TO_DO(cudaFuncSetAttribute) NOTHING_TO_DO(cuFuncSetAttribute)
NOTHING_TO_DO(cuFuncSetCacheConfig) NOTHING_TO_DO(cuTensorMapEncodeTiled)

}  // extern "C"
}  // namespace card

// A libcuda.so.1 that runs nothing, and hands each launch to `on_launch`. It is loaded lazily, and so needs only the
// functions that Triton calls on the way to a launch.
#include <cuda.h>

#include <cstring>

extern "C" {
void (*on_launch)(const char* name, unsigned blocks, void* stream, void** parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  on_launch(reinterpret_cast<const char*>(function), config->gridDimX, config->hStream, parameters);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* device_address, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(device_address) = address;
  return CUDA_SUCCESS;
}

// Every limit is ample, and every handle is 1.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = 227 << 10, CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return *value = 1024, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(1), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return *module = CUmodule(1), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice*, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
}

// A stand-in for the CUDA driver, the CUDA runtime and cuBLAS. It describes an H100, and runs no kernel.
//
// Device memory is ordinary address space, so Python can give small tensors their values. Only small
// copies move bytes. build.py adds a stub for each function that is not defined here.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define MEMORY (80ul << 30)
#define LARGEST_COPY (16ul << 20)
#define MULTIPROCESSORS 132
#define SHARED_MEMORY 232448

// counts.py reads these.
atomic_long null_launches, null_syncs, null_misaligned_gemms;

// What the stubs do.

int null_succeed(void) { return 0; }

int null_launch(void) {
  null_launches++;
  return 0;
}

int null_sync(void) {
  null_syncs++;
  return 0;
}

int null_new_handle(intptr_t *handle) {
  static atomic_long next = 1 << 12;
  *handle = next += 16;
  return 0;
}

int null_answer_zero(void *object, int *answer) {
  *answer = 0;
  return 0;
}

int null_version(int *version) {
  *version = CUDA_VERSION;
  return 0;
}

// The device.

static _Thread_local int current_device;

int cudaGetDeviceCount(int *count) {
  *count = 8;
  return 0;
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return 0;
}

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return 0;
}

static int attribute_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return MULTIPROCESSORS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SHARED_MEMORY;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    default: return 0;
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute_of(attribute);
  return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) { return cuDeviceGetAttribute(value, attribute, 0); }

int cudaGetDeviceProperties(struct cudaDeviceProp *device) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, "null driver (runs no kernel)");
  device->major = 9;
  device->totalGlobalMem = MEMORY;
  device->l2CacheSize = 50 << 20;
  device->multiProcessorCount = MULTIPROCESSORS;
  device->warpSize = 32;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = INT32_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = SHARED_MEMORY;
  device->sharedMemPerMultiprocessor = SHARED_MEMORY + 1024;
  return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = null_succeed;
  if (status) *status = 0;
  return 0;
}

const char *cudaGetErrorString(int error) { return "the null driver refuses this call"; }

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString(error);
  return 0;
}

// Memory. It is never given back, since torch's allocators reuse it.

struct allocation {
  char *start;
  size_t size;
  enum cudaMemoryType type;
};
static struct allocation allocations[1 << 16];
static atomic_int allocation_count;

static int allocate(void **pointer, size_t size, enum cudaMemoryType type) {
  if (size > MEMORY) return cudaErrorMemoryAllocation;
  size += 1;
  *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  allocations[allocation_count++] = (struct allocation){*pointer, size, type};
  return 0;
}

static enum cudaMemoryType memory_type(const char *pointer) {
  for (struct allocation *each = allocations; each < allocations + allocation_count; each++)
    if (pointer >= each->start && pointer < each->start + each->size) return each->type;
  return cudaMemoryTypeUnregistered;
}

int cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }

int cudaHostAlloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeHost); }

int cudaMemGetInfo(size_t *unused, size_t *total) {
  *unused = *total = MEMORY;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
  memset(attributes, 0, sizeof *attributes);
  attributes->type = memory_type(pointer);
  attributes->devicePointer = attributes->hostPointer = pointer;
  return 0;
}

// Triton's launcher asks this of each argument, and so refuses a CPU tensor.
CUresult cuPointerGetAttribute(void *address, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)address = pointer;
  return memory_type((char *)pointer) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  if (size <= LARGEST_COPY) memmove(target, source, size);
  return null_launch();
}

int cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  null_sync();
  return cudaMemcpyAsync(target, source, size, kind);
}

// Streams. A capture has a beginning and an end, and records nothing.

static _Thread_local dim3 pushed_grid;
static _Thread_local int last_error;
static atomic_int capture_status = cudaStreamCaptureStatusNone;

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -5;
  return 0;
}

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return 0;
}

int cudaStreamBeginCapture(void) {
  capture_status = cudaStreamCaptureStatusActive;
  return 0;
}

int cudaStreamEndCapture(void *stream, intptr_t *graph) {
  capture_status = cudaStreamCaptureStatusNone;
  return null_new_handle(graph);
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = capture_status;
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

// Kernels. A launch is counted, and refused if a real device would refuse its grid.

static int launch_grid(unsigned x, unsigned y, unsigned z) {
  null_launch();
  return x && y && z && x <= INT32_MAX && y <= 65535 && z <= 65535 ? 0 : cudaErrorInvalidValue;
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

void *__cudaRegisterFatBinary(void) { return allocations; }

int __cudaPushCallConfiguration(dim3 grid) {
  pushed_grid = grid;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid) {
  *grid = pushed_grid;
  return 0;
}

int cudaLaunchKernel(void *kernel, dim3 grid) {
  int error = launch_grid(grid.x, grid.y, grid.z);
  if (error) last_error = error;
  return error;
}

int __cudaLaunchKernel(void *kernel, dim3 grid) { return cudaLaunchKernel(kernel, grid); }

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction kernel, void **arguments, void **extra) {
  return launch_grid(launch->gridDimX, launch->gridDimY, launch->gridDimZ);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  attributes->binaryVersion = attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  *blocks = 2;
  return 0;
}

// cuBLAS.

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

// torch calls this for 16-bit factors. Tensor cores are fastest if every address, every leading dimension and the
// length of every contiguous dimension is a multiple of 16 bytes.
int cublasGemmEx(void *handle, int transposes_a, int transposes_b, int m, int n, int k, void *alpha, uintptr_t a,
                 int a_type, int lda, uintptr_t b, int b_type, int ldb, void *beta, uintptr_t c, int c_type, int ldc) {
  int lengths = (transposes_a ? k : m) | (transposes_b ? n : k) | m;
  if ((lengths | lda | ldb | ldc) % 8 || (a | b | c) % 16) null_misaligned_gemms++;
  return null_launch();
}

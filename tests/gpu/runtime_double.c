/* A test double of CUDA's runtime, on top of that of its driver, so that a CUDA build of PyTorch
 * runs without a GPU. Its allocator, streams, events, generators and autograd threads are then the
 * real ones. Copies work, in graphs too; its kernels do nothing, so most values mean nothing. */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "double/double.h"

enum { MOST_PINNED = 4096, MOST_IN_GRAPH = 256, PAGE = 4096 };

struct CUgraph_st {
    struct {
        void *to;
        const void *from;
        size_t size;
    } copies[MOST_IN_GRAPH];
    size_t count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uintptr_t start;
    size_t size;
} pinned[MOST_PINNED];
static size_t pinned_count;
static cudaStream_t capturing;
static cudaGraph_t captured;

__attribute__((constructor)) static void start(void) { double_serve_runtime(); }

static int succeed(void) { return 0; }

/* Under another name in C, since the header declares its parameters. */
#define SUCCEEDS(name) int stub_of_##name(void) __asm__(#name) __attribute__((alias("succeed")))

SUCCEEDS(cudaSetDevice);
SUCCEEDS(cudaGetLastError);
SUCCEEDS(cudaPeekAtLastError);
SUCCEEDS(cudaDeviceSynchronize);
SUCCEEDS(cudaStreamSynchronize);
SUCCEEDS(cudaStreamQuery);
SUCCEEDS(cudaStreamWaitEvent);
SUCCEEDS(cudaEventRecord);
SUCCEEDS(cudaEventRecordWithFlags);
SUCCEEDS(cudaEventQuery);
SUCCEEDS(cudaEventSynchronize);
SUCCEEDS(cudaEventDestroy);
SUCCEEDS(cudaFree);
SUCCEEDS(cudaFreeHost);
SUCCEEDS(cudaThreadExchangeStreamCaptureMode);
SUCCEEDS(cudaFuncSetAttribute);
SUCCEEDS(cudaLaunchKernel);
SUCCEEDS(cudaLaunchKernelExC);
SUCCEEDS(__cudaLaunchKernel);
SUCCEEDS(__cudaGetKernel);
SUCCEEDS(__cudaPushCallConfiguration);
SUCCEEDS(__cudaPopCallConfiguration);
SUCCEEDS(cudaGraphDestroy);
SUCCEEDS(cudaGraphExecDestroy);
SUCCEEDS(cudaGraphGetNodes);
SUCCEEDS(cuCtxSetCurrent);
SUCCEEDS(cuCtxGetLimit);
SUCCEEDS(cuCtxSetLimit);
SUCCEEDS(cuFuncSetAttribute);
SUCCEEDS(cuFuncSetCacheConfig);
SUCCEEDS(cuModuleUnload);
SUCCEEDS(cuLaunchKernelEx);
SUCCEEDS(cublasCreate_v2);
SUCCEEDS(cublasSetStream_v2);
SUCCEEDS(cublasSetWorkspace_v2);
SUCCEEDS(cublasSetMathMode);
SUCCEEDS(cublasGetMathMode);
SUCCEEDS(cublasSgemm_v2);
SUCCEEDS(cublasGemmEx);
SUCCEEDS(cublasGemmStridedBatchedEx);
SUCCEEDS(cublasSgemmStridedBatched);

static cudaError_t give(int *place, int value) {
    *place = value;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return give(count, 1); }
cudaError_t cudaGetDevice(int *device) { return give(device, 0); }
cudaError_t cudaDriverGetVersion(int *driverVersion) { return give(driverVersion, CUDART_VERSION); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    *greatestPriority = -1;
    return give(leastPriority, 0);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    *prop = (struct cudaDeviceProp){.name = "test double",
                                    .totalGlobalMem = (size_t)1 << 32,
                                    .sharedMemPerBlock = 48 << 10,
                                    .sharedMemPerBlockOptin = 227 << 10,
                                    .sharedMemPerMultiprocessor = 228 << 10,
                                    .regsPerMultiprocessor = 64 << 10,
                                    .warpSize = 32,
                                    .maxThreadsPerBlock = 1024,
                                    .maxThreadsDim = {1024, 1024, 64},
                                    .maxGridSize = {INT32_MAX, 65535, 65535},
                                    .major = 9,
                                    .multiProcessorCount = 4,
                                    .maxThreadsPerMultiProcessor = 2048};
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}

/* The attention kernels ask for these two. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    (void)device;
    return give(value, attr == cudaDevAttrMultiProcessorCount ? 4 : 227 << 10);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func) {
    (void)func;
    *attr = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks, const void *func,
                                                                   int blockSize,
                                                                   size_t dynamicSMemSize,
                                                                   unsigned flags) {
    (void)func, (void)blockSize, (void)dynamicSMemSize, (void)flags;
    return give(numBlocks, 1);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = *total = (size_t)1 << 32;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    const size_t alignment = 512;
    *devPtr = aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);
    return *devPtr ? cudaMemset(*devPtr, 0, size) : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
    (void)flags;
    pthread_mutex_lock(&lock);
    const bool succeeded = pinned_count < MOST_PINNED && cudaMalloc(pHost, size) == cudaSuccess;
    if (succeeded) {
        pinned[pinned_count].start = (uintptr_t)*pHost;
        pinned[pinned_count++].size = size;
    }
    pthread_mutex_unlock(&lock);
    return succeeded ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < pinned_count; i++) {
        if ((uintptr_t)ptr - pinned[i].start < pinned[i].size) {
            attributes->type = cudaMemoryTypeHost;
        }
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

static size_t touched(size_t count) {
    return double_is_only_counting() && count > PAGE ? 0 : count;
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    memset(devPtr, value, touched(count));
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    (void)stream;
    return cudaMemset(devPtr, value, count);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    (void)kind;
    if (!stream || stream != capturing) {
        memmove(dst, src, touched(count));
        return cudaSuccess;
    }
    if (captured->count == MOST_IN_GRAPH) {
        return cudaErrorMemoryAllocation;
    }
    captured->copies[captured->count].to = dst;
    captured->copies[captured->count].from = src;
    captured->copies[captured->count++].size = count;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
    (void)flags;
    *pGraphExec = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    const struct CUgraph_st *graph = (cudaGraph_t)graphExec;
    for (size_t i = 0; i < graph->count; i++) {
        cudaMemcpyAsync(graph->copies[i].to, graph->copies[i].from, graph->copies[i].size,
                        cudaMemcpyDefault, stream);
    }
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    (void)flags, (void)priority;
    *pStream = double_stream(0);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    (void)flags;
    return cudaMalloc((void **)event, 1);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    (void)start, (void)end;
    *ms = 1;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    (void)mode;
    capturing = stream;
    double_set_capturing(stream, true);
    return cudaMalloc((void **)&captured, sizeof *captured);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    capturing = NULL;
    double_set_capturing(stream, false);
    *pGraph = captured;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = stream && stream == capturing;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
                                     const cudaGraphEdgeData **edgeData_out,
                                     size_t *numDependencies_out) {
    if (graph_out) {
        *graph_out = captured;
    }
    (void)dependencies_out, (void)edgeData_out;
    if (id_out) {
        *id_out = 1;
    }
    if (numDependencies_out) {
        *numDependencies_out = 0;
    }
    return cudaStreamIsCapturing(stream, captureStatus_out);
}

/* What PyTorch, Triton and the recorder's facts ask of the driver itself. */
fd_cu_result cuDriverGetVersion(int *version) { return give(version, CUDART_VERSION); }
fd_cu_result cuCtxGetDevice(int *device) { return give(device, 0); }

fd_cu_result cuModuleLoad(fd_cu_module *module, const char *path) {
    return cuModuleLoadData(module, path);
}

/* Attribute 0 is the most threads in a block, and the others count memory and registers. */
fd_cu_result cuFuncGetAttribute(int *value, unsigned attribute, fd_cu_function function) {
    (void)function;
    return give(value, attribute ? 0 : 1024);
}

/* Only a pointer's address on the GPU is asked for. */
fd_cu_result cuPointerGetAttribute(fd_cu_pointer *address, unsigned attribute,
                                   fd_cu_pointer pointer) {
    (void)attribute;
    *address = pointer;
    return 0;
}

fd_cu_result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    return give(active, !device);
}

fd_cu_result cuCtxGetCurrent(fd_cu_context *context) {
    return cuDevicePrimaryCtxRetain(context, 0);
}

/* NVRTC asks for this to reach the driver's cache, and does without. */
fd_cu_result cuGetExportTable(const void **table, const void *name) {
    (void)name;
    *table = NULL;
    return cudaErrorSymbolNotFound;
}

/* The calls of the CUDA driver, the runtime and cuBLAS that must answer something. driver.py defines the card's
   figures, and appends every other call of the headers as one that succeeds and does nothing. */

#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CALL(name, parameters, ...) int name parameters { __VA_ARGS__; return 0; }

/* Each attribute's name, its field in cudaDeviceProp, and its value. */
#define ATTRIBUTES(X) \
  X(ComputeCapabilityMajor, major, CAPABILITY / 10) \
  X(ComputeCapabilityMinor, minor, CAPABILITY % 10) \
  X(MultiProcessorCount, multiProcessorCount, PROCESSORS) \
  X(WarpSize, warpSize, 32) \
  X(L2CacheSize, l2CacheSize, CACHE) \
  X(GlobalMemoryBusWidth, memoryBusWidth, 5120) \
  X(MaxThreadsPerBlock, maxThreadsPerBlock, 1024) \
  X(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor, CAPABILITY == 89 || CAPABILITY == 120 ? 1536 : 2048) \
  X(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor, 32) \
  X(MaxRegistersPerBlock, regsPerBlock, 65536) \
  X(MaxRegistersPerMultiprocessor, regsPerMultiprocessor, 65536) \
  X(MaxSharedMemoryPerBlock, sharedMemPerBlock, 49152) \
  X(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin, SHARED - 1024) \
  X(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor, SHARED) \
  X(MaxBlockDimX, maxThreadsDim[0], 1024) \
  X(MaxBlockDimY, maxThreadsDim[1], 1024) \
  X(MaxBlockDimZ, maxThreadsDim[2], 64) \
  X(MaxGridDimX, maxGridSize[0], 2147483647) \
  X(MaxGridDimY, maxGridSize[1], 65535) \
  X(MaxGridDimZ, maxGridSize[2], 65535)
#define CASE(name, field, value) case cudaDevAttr##name: return value;
#define FIELD(name, field, value) p->field = value;

/* Read and set by driver.py. */
long waits, overlapped; /* the second: waits for an event behind which more work is queued */
long pinned, uploaded, downloaded, strays, capture; /* strays: kernels whose values nothing computes. capture: its number, or 0 */
void (*on_launch)(void), (*on_read)(void *, size_t);

static int context, device;
static void *captured;     /* the stream */
static __thread int muted; /* while torch's own CUDA code runs an operator whose values the simulation computes */

/* Vector clocks, for races.py. Each has, for every stream, how many of its launches are known to be over. A stream's
   handle is the address of its clock, and so is an event's. */
typedef long Clock[STREAMS];
Clock stream_clocks[STREAMS], host_clock;
void (*on_wait)(long *);
static int streams = 1;
static long launches; /* an event keeps their number after its clock */
static __thread int polls; /* since this thread's last launch */

void mute(int on) { muted = on; }

static int attribute(int which) {
  switch (which) {
    ATTRIBUTES(CASE)
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1600000;
  }
  return 0;
}

static int launch(void) {
  polls = 0, launches++;
  if (on_launch) on_launch();
  return 0;
}

static int kernel(void) {
  strays += !muted;
  return launch();
}

static long *clock_of(long *stream) { return stream > (long *)cudaStreamPerThread ? stream : stream_clocks[0]; }

static void merge(long *into, long *from) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&mutex);
  for (int n = 0; n < streams; n++) if (into[n] < from[n]) into[n] = from[n];
  pthread_mutex_unlock(&mutex);
}

/* The host learns that the work of a stream or an event is over, or with no clock, that all work is. */
static void finish(long *clock) {
  Clock over = {0};
  for (int n = 0; n < streams; n++) over[n] = (clock ? clock : stream_clocks[n])[n];
  if (on_wait) on_wait(over);
  merge(host_clock, over);
}

static int wait(long *clock) {
  waits++;
  finish(clock);
  return capture ? cudaErrorStreamCaptureUnsupported : 0;
}

/* The card is as slow as it may be, or the allocators' queries would hide races. Only a loop of queries is a wait. */
static int query(long *clock) {
  if (++polls % 200 == 0) finish(clock);
  for (int n = 0; n < streams; n++) if (host_clock[n] < clock[n]) return cudaErrorNotReady;
  return 0;
}

static int is_capturing(void *stream) { return capture && stream == captured; }

static void *map(size_t size, int access) { return mmap(0, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0); }

/* Unless it HOLDS_VALUES, the device's memory is address space that is never touched, so a model of any size fits. */
static void *reserve(size_t size) { return map(size, HOLDS_VALUES ? PROT_READ | PROT_WRITE : PROT_NONE); }

static int handle(void *out) {
  *(void **)out = calloc(1, 64);
  return 0;
}

/* The device. Each of a node's ranks sees one for every rank. */
CALL(cudaGetDeviceCount, (int *out), char *ranks = getenv("LOCAL_WORLD_SIZE"); *out = ranks ? atoi(ranks) : 1)
CALL(cudaSetDevice, (int index), device = index)
CALL(cudaGetDevice, (int *out), *out = device)
CALL(cudaGetDeviceProperties, (struct cudaDeviceProp *p),
     memset(p, 0, sizeof *p); ATTRIBUTES(FIELD) strcpy(p->name, NAME); p->totalGlobalMem = MEMORY)
CALL(cudaDeviceGetAttribute, (int *out, int which), *out = attribute(which))
CALL(cuDeviceGetAttribute, (int *out, int which), *out = attribute(which))
CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *most), *least = 0; *most = -5)
CALL(cuDevicePrimaryCtxGetState, (int device, int *flags, int *active), *flags = 0; *active = 1)
CALL(cuCtxGetCurrent, (void **out), *out = &context)
CALL(cuGetExportTable, (void), return 1)
CALL(cuptiGetResultString, (int status, char **out), *out = "no CUPTI")
CALL(cudaGetDriverEntryPointByVersion, (char *name, void **out, int version, long flags, int *status),
     *out = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); if (status) *status = !*out)

/* Memory. */
static struct { char *start, *stop; } locked[1 << 16];
static int locks;

static void lock(char *start, size_t size) {
  int place = locks++ % (1 << 16);
  pinned += size, locked[place].start = start, locked[place].stop = start + size;
}

int is_pinned(char *at) {
  for (int n = 0; n < locks && n < 1 << 16; n++) if (locked[n].start <= at && at < locked[n].stop) return 1;
  return 0;
}

CALL(cudaMalloc, (void **out, size_t size), *out = reserve(size))
CALL(cuMemAddressReserve, (void **out, size_t size), *out = reserve(size)) /* for expandable segments */
CALL(cuMemGetAllocationGranularity, (size_t *out), *out = 2 << 20)
CALL(cudaHostAlloc, (void **out, size_t size), lock(*out = map(size, PROT_READ | PROT_WRITE), size))
CALL(cudaHostRegister, (void *start, size_t size), lock(start, size))
CALL(cudaHostUnregister, (char *start), finish(0); /* the driver waits for the device */
     for (int n = 0; n < 1 << 16; n++) if (locked[n].start == start) locked[n].stop = 0)
CALL(cudaMemGetInfo, (size_t *free, size_t *total), *free = *total = MEMORY)
CALL(cudaMemcpyAsync, (void *to, void *from, size_t size, int kind, long *stream),
     if (HOLDS_VALUES && !muted) memmove(to, from, size);
     uploaded += size * (kind == cudaMemcpyHostToDevice), downloaded += size * (kind == cudaMemcpyDeviceToHost);
     if (!HOLDS_VALUES && kind == cudaMemcpyDeviceToHost) on_read(to, size);
     if (kind == cudaMemcpyDeviceToHost && !is_pinned(to)) finish(clock_of(stream)); /* such a copy always blocks */
     launch())
CALL(cudaPointerGetAttributes, (struct cudaPointerAttributes *out, char *at), memset(out, 0, sizeof *out);
     if (is_pinned(at)) out->type = cudaMemoryTypeHost)
CALL(cuPointerGetAttribute, (void **out, int which, void *pointer), *out = pointer)

/* Streams, events and graphs. Every timing is a tie, and a wait during a capture fails, as it does on a card. */
CALL(cudaStreamBeginCapture, (void *stream), static long count; capture = ++count; captured = stream)
CALL(cudaStreamEndCapture, (void *stream, void **graph), capture = 0; handle(graph))
CALL(cudaStreamIsCapturing, (void *stream, int *status), *status = is_capturing(stream))
CALL(cudaStreamGetCaptureInfo, (void *stream, int *status, long *id), *status = is_capturing(stream); if (id) *id = capture)
CALL(cudaGraphGetNodes, (void *graph, void *nodes, size_t *count), *count = 1)
CALL(cudaStreamCreateWithPriority, (long **out), *out = stream_clocks[__sync_fetch_and_add(&streams, 1)])
CALL(cudaStreamCreateWithFlags, (long **out), cudaStreamCreateWithPriority(out))
CALL(cudaStreamCreate, (long **out), cudaStreamCreateWithPriority(out))
CALL(cudaEventCreateWithFlags, (long **out), *out = calloc(1, sizeof(Clock) + sizeof launches))
CALL(cudaEventCreate, (long **out), cudaEventCreateWithFlags(out))
CALL(cudaEventDestroy, (long *event), free(event))
CALL(cudaEventRecordWithFlags, (long *event, long *stream),
     memcpy(event, clock_of(stream), sizeof(Clock)); event[STREAMS] = launches)
CALL(cudaEventRecord, (long *event, long *stream), cudaEventRecordWithFlags(event, stream))
CALL(cudaStreamWaitEvent, (long *stream, long *event), merge(clock_of(stream), event))
CALL(cudaStreamQuery, (long *stream), return query(clock_of(stream)))
CALL(cudaEventQuery, (long *event), return query(event))
CALL(cudaStreamSynchronize, (long *stream), return wait(clock_of(stream)))
CALL(cudaDeviceSynchronize, (void), return wait(0))
CALL(cudaEventSynchronize, (long *event), overlapped += launches > event[STREAMS]; return wait(event))
CALL(cudaEventElapsedTime, (float *ms), *ms = 5)

/* Kernels. Attribute 0 is the most threads in a block, and 4 the registers of a thread. */
CALL(__cudaGetKernel, (void **out, void *function), *out = function)
CALL(__cudaLaunchKernel, (void), kernel())
CALL(__cudaPushCallConfiguration, (void))
CALL(__cudaPopCallConfiguration, (void))
CALL(cudaFuncGetAttributes, (struct cudaFuncAttributes *a), memset(a, 0, sizeof *a);
     a->maxThreadsPerBlock = 1024; a->numRegs = 32;
     a->ptxVersion = a->binaryVersion = CAPABILITY == 89 ? 86 : CAPABILITY) /* torch has no build for 8.9 */
CALL(cuFuncGetAttribute, (int *out, int which), *out = which == 0 ? 1024 : which == 4 ? 32 : 0)
CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks), *blocks = 2)
CALL(cublasLtMatmulAlgoGetHeuristic,
     (long a, long b, long c, long d, long e, long f, long g, int wanted, long h, int *found), *found = 1)

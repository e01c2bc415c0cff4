/* What a test's program calls of the stand-in for the CUDA driver. */
#include <stddef.h>
#include <stdint.h>

typedef struct Stream Stream;
typedef struct Graph Graph;

int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes);
int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority);
int cuStreamSynchronize(Stream *stream);
int cuStreamBeginCapture_v2(Stream *stream, int mode);
int cuStreamEndCapture(Stream *stream, Graph **graph);
int cuGraphLaunch(Graph *graph, Stream *stream);
int cuGraphDestroy(Graph *graph);
/* How many ranges of host memory are pinned. */
int stand_in_pins(void);

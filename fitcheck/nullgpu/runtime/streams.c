/* Streams, events and graph capture. All work is done the moment that it is queued. */
#include "null.h"

/* A stream takes part in a capture that began on it, or that it joined by waiting for one of its events. */
struct stream { int priority, flags; uint64_t capture; };
struct event { uint64_t capture; };
static uint64_t open_capture, captures;
static char graph; /* Graphs hold nothing, so one serves for all. */

/* The default streams are the handles 0, 1 and 2. */
static struct stream *resolve(struct stream *stream) {
    static struct stream default_stream;
    return (uintptr_t)stream <= 2 ? &default_stream : stream;
}

static bool is_capturing(struct stream *stream) { return open_capture && resolve(stream)->capture == open_capture; }

int cudaStreamCreateWithPriority(struct stream **stream, int flags, int priority) {
    *stream = malloc(sizeof **stream);
    **stream = (struct stream){priority, flags, 0};
    return SUCCESS;
}

int cudaStreamCreateWithFlags(struct stream **stream, int flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
int cudaStreamCreate(struct stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cuStreamCreate(struct stream **stream, int flags) { return cudaStreamCreateWithFlags(stream, flags); }
int cudaStreamGetPriority(struct stream *stream, int *priority) { return answer(priority, resolve(stream)->priority); }
int cudaStreamGetFlags(struct stream *stream, int *flags) { return answer(flags, resolve(stream)->flags); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}

int cudaEventCreate(struct event **event) {
    *event = calloc(1, sizeof **event);
    return SUCCESS;
}

int cudaEventDestroy(struct event *event) {
    free(event);
    return SUCCESS;
}

int cudaEventRecord(struct event *event, struct stream *stream) {
    event->capture = resolve(stream)->capture;
    return SUCCESS;
}

int cudaStreamWaitEvent(struct stream *stream, struct event *event) {
    if (open_capture && event->capture == open_capture) resolve(stream)->capture = open_capture;
    return SUCCESS;
}

/* There is no clock. Autotuners repeat a kernel until some milliseconds have passed, so a long time ends them soon. */
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 100;
    return SUCCESS;
}

int cudaEventCreateWithFlags(struct event **event) { return cudaEventCreate(event); }
int cudaEventRecordWithFlags(struct event *event, struct stream *stream) { return cudaEventRecord(event, stream); }
int cudaEventElapsedTime_v2(float *milliseconds) { return cudaEventElapsedTime(milliseconds); }

int cudaLaunchHostFunc(struct stream *stream, void (*function)(void *), void *data) {
    if (!is_capturing(stream)) function(data);
    return SUCCESS;
}

int cudaStreamAddCallback(struct stream *stream, void (*callback)(void *, int, void *), void *data) {
    callback(stream, SUCCESS, data);
    return SUCCESS;
}

int cudaStreamBeginCapture(struct stream *stream) {
    resolve(stream)->capture = open_capture = ++captures;
    return SUCCESS;
}

int cudaStreamEndCapture(struct stream *stream, void **captured) {
    open_capture = 0;
    *captured = &graph;
    return SUCCESS;
}

int cudaStreamIsCapturing(struct stream *stream, int *status) { return answer(status, is_capturing(stream)); }
int cuStreamIsCapturing(struct stream *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

/* CUDA 13's form. CUDA 12 has it as _v3, and one without the edges as _v2. */
int cudaStreamGetCaptureInfo(struct stream *stream, int *status, uint64_t *id, void **captured, void **nodes,
                             void **edges, size_t *node_count) {
    if (id) *id = resolve(stream)->capture;
    if (captured) *captured = &graph;
    if (nodes) *nodes = NULL;
    if (edges) *edges = NULL;
    if (node_count) *node_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v3(struct stream *stream, int *status, uint64_t *id, void **captured, void **nodes,
                                void **edges, size_t *node_count) {
    return cudaStreamGetCaptureInfo(stream, status, id, captured, nodes, edges, node_count);
}

int cudaStreamGetCaptureInfo_v2(struct stream *stream, int *status, uint64_t *id, void **captured, void **nodes,
                                size_t *node_count) {
    return cudaStreamGetCaptureInfo(stream, status, id, captured, nodes, NULL, node_count);
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
    static __thread int current;
    int previous = current;
    current = *mode;
    return answer(mode, previous);
}

/* One node stands for all that was captured: torch warns of a graph with none. */
int cudaGraphGetNodes(void *captured, void **nodes, size_t *count) {
    if (nodes && *count) nodes[0] = &graph;
    *count = 1;
    return SUCCESS;
}

int cudaGraphInstantiate(void **executable) {
    null_doubt("the driver's memory for CUDA graphs");
    return new_handle(executable);
}

int cudaGraphInstantiateWithFlags(void **executable) { return cudaGraphInstantiate(executable); }
int cudaUserObjectCreate(void **object) { return new_handle(object); }

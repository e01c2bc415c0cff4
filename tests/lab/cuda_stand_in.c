/* A stand-in for the CUDA driver, built as libcuda.so.1. It is no GPU, and shows nothing about one.
 *
 * It has what dpucoll uses, as the driver's reference describes it. A stream is a thread. Device memory is host memory
 * under addresses that the host cannot touch. A capture records commands, and a replay runs them in that order. It
 * refuses what the reference forbids: calls from a host function or a destructor, pinning or waiting during a global
 * capture, memory that is not pinned, and a capture that leaves a stream unjoined. */
#include "cuda_stand_in.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904, RELAXED = 2 };
enum { MOST = 256 };
static const uint64_t ON_DEVICE = 1ull << 55;

typedef struct Command {
    enum { COPY, WRITE, AWAIT_AT_LEAST, AWAIT_EQUAL, CALL } kind;
    void *to;
    const void *from;
    size_t amount;
    void (*function)(void *);
    struct Command *next;
} Command;

typedef struct {
    Command *first, *last;
} List;

struct Graph {
    List commands, destructors;
    uint64_t id;
    int is_invalid, member_count;
    Stream *members[MOST];
};

struct Stream {
    List commands;
    uint32_t given;
    _Atomic uint32_t finished;
    Graph *capture;
    /* In a capture: its commands that no other stream has waited for. */
    int is_ahead;
};

typedef struct {
    Stream *stream;
    uint32_t position;
    Graph *capture;
} Event;

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static struct {
    char *start, *end;
} pinned[MOST];
static Graph *_Atomic capturing;
static _Thread_local int capture_mode, is_in_callback;

static void enter(void) {
    if (is_in_callback) fputs("the driver was called from a callback\n", stderr), abort();
}

static int check_captures(void) {
    enter();
    Graph *graph = capturing;
    return graph && capture_mode != RELAXED ? (graph->is_invalid = 1, CAPTURE_UNSUPPORTED) : 0;
}

static void append(List *list, Command command) {
    Command *copy = malloc(sizeof *copy);
    *copy = command, copy->next = NULL;
    *(list->first ? &list->last->next : &list->first) = copy;
    list->last = copy;
}

static void execute(const Command *command) {
    _Atomic uint32_t *word = command->to;
    switch (command->kind) {
    case COPY: memcpy(command->to, command->from, command->amount); break;
    case WRITE: *word = command->amount; break;
    case AWAIT_AT_LEAST: while ((int32_t)(*word - (uint32_t)command->amount) < 0) sched_yield(); break;
    case AWAIT_EQUAL: while (*word != command->amount) sched_yield(); break;
    case CALL: is_in_callback = 1, command->function(command->to), is_in_callback = 0; break;
    }
}

static void *serve(void *argument) {
    for (Stream *stream = argument;; stream->finished++) {
        pthread_mutex_lock(&guard);
        while (!stream->commands.first) pthread_cond_wait(&news, &guard);
        Command *command = stream->commands.first;
        stream->commands.first = command->next;
        pthread_mutex_unlock(&guard);
        execute(command), free(command);
    }
    return NULL;
}

static int enqueue(Stream *stream, Command command) {
    enter();
    if (stream->capture) return append(&stream->capture->commands, command), stream->is_ahead = 1, 0;
    pthread_mutex_lock(&guard);
    append(&stream->commands, command), stream->given++;
    pthread_cond_broadcast(&news), pthread_mutex_unlock(&guard);
    return 0;
}

static int is_pinned(const void *start, size_t bytes) {
    int found = 0;
    pthread_mutex_lock(&guard);
    for (int i = 0; i < MOST; i++) found |= pinned[i].start <= (char *)start && (char *)start + bytes <= pinned[i].end;
    pthread_mutex_unlock(&guard);
    return found;
}

static int replace_pin(char *old, char *start, char *end) {
    int code = check_captures(), place = 0;
    pthread_mutex_lock(&guard);
    while (place < MOST && pinned[place].start != old) place++;
    if (!code && place < MOST) pinned[place].start = start, pinned[place].end = end;
    pthread_mutex_unlock(&guard);
    return code ? code : place == MOST;
}

static void *real(uint64_t address) { return (void *)(address ^ ON_DEVICE); }

int cuInit(unsigned flags) { return flags != 0; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuCtxPushCurrent_v2(void *context) { return enter(), context != &guard; }
int cuCtxPopCurrent_v2(void **context) { return *context = &guard, 0; }
int cuStreamGetCtx(Stream *stream, void **context) { return *context = &guard, !stream; }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return *address = (uint64_t)calloc(bytes, 1) | ON_DEVICE, 0; }
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t bytes) { return memcpy(real(to), from, bytes), 0; }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes) { return memcpy(to, real(from), bytes), 0; }
int cuMemHostUnregister(char *start) { return replace_pin(start, NULL, NULL); }
int cuEventDestroy_v2(Event *event) { return free(event), 0; }
int cuStreamDestroy_v2(Stream *stream) { return !stream; }

int cuPointerGetAttribute(void **context, int attribute, uint64_t address) {
    return *context = &guard, attribute != 1 || !(address & ON_DEVICE);
}

int cuMemHostRegister_v2(char *start, size_t bytes, unsigned flags) {
    return (void)flags, is_pinned(start, 1) ? INVALID_VALUE : replace_pin(NULL, start, start + bytes);
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *start, unsigned flags) {
    return *address = (uint64_t)start | ON_DEVICE, flags || !is_pinned(start, 1);
}

int stand_in_pins(void) {
    int count = 0;
    pthread_mutex_lock(&guard);
    for (int i = 0; i < MOST; i++) count += pinned[i].start != NULL;
    pthread_mutex_unlock(&guard);
    return count;
}

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    pthread_t thread;
    (void)flags, (void)priority;
    return pthread_create(&thread, NULL, serve, *stream = calloc(1, sizeof **stream));
}

int cuStreamSynchronize(Stream *stream) {
    if (stream->capture) return stream->capture->is_invalid = 1, CAPTURE_UNSUPPORTED;
    int code = check_captures();
    while (!code && stream->finished != stream->given) sched_yield();
    return code;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes, Stream *stream) {
    return !is_pinned(to, bytes) || enqueue(stream, (Command){.kind = COPY, .to = to, .from = real(from), .amount = bytes});
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t bytes, Stream *stream) {
    return !is_pinned(from, bytes) || enqueue(stream, (Command){.kind = COPY, .to = real(to), .from = from, .amount = bytes});
}

int cuStreamWriteValue32_v2(Stream *stream, uint64_t word, uint32_t value, unsigned flags) {
    return flags || enqueue(stream, (Command){.kind = WRITE, .to = real(word), .amount = value});
}

int cuStreamWaitValue32_v2(Stream *stream, uint64_t word, uint32_t value, unsigned flags) {
    return flags > 1 || enqueue(stream, (Command){.kind = AWAIT_AT_LEAST + flags, .to = real(word), .amount = value});
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return enqueue(stream, (Command){.kind = CALL, .to = argument, .function = function});
}

int cuEventCreate(Event **event, unsigned flags) { return (void)flags, !(*event = calloc(1, sizeof **event)); }
int cuEventRecord(Event *event, Stream *stream) { return *event = (Event){stream, stream->given, stream->capture}, 0; }

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    Graph *graph = event->capture;
    if (flags || graph != (stream->capture ? stream->capture : graph) || (graph && graph != capturing)) return INVALID_VALUE;
    if (!graph) return enqueue(stream, (Command){.kind = AWAIT_AT_LEAST, .to = &event->stream->finished, .amount = event->position});
    if (!stream->capture) stream->capture = graph, graph->members[graph->member_count++] = stream;
    return event->stream->is_ahead = 0, 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    static uint64_t captures;
    capturing = stream->capture = calloc(1, sizeof(Graph));
    return stream->capture->id = ++captures, mode != 0;
}

int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id, Graph **graph, void *nodes, size_t *count) {
    *graph = stream->capture, *status = *graph ? 1 + (*graph)->is_invalid : 0, *id = *graph ? (*graph)->id : 0;
    return nodes || count;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    int code = (*graph = stream->capture)->is_invalid ? CAPTURE_INVALIDATED : 0;
    for (int i = 0; i < (*graph)->member_count; i++) {
        if ((*graph)->members[i]->is_ahead) code = CAPTURE_UNJOINED;
        (*graph)->members[i]->capture = NULL;
    }
    capturing = stream->capture = NULL;
    return code;
}

int cuUserObjectCreate(Command **object, void *argument, void (*destroy)(void *), unsigned count, unsigned flags) {
    *object = malloc(sizeof **object), **object = (Command){.kind = CALL, .to = argument, .function = destroy};
    return count != 1 || flags != 1;
}

int cuGraphRetainUserObject(Graph *graph, Command *object, unsigned count, unsigned flags) {
    return append(&graph->destructors, *object), free(object), count != 1 || flags != 1;
}

/* A graph is its own instance here. */
int cuGraphLaunch(Graph *graph, Stream *stream) {
    for (Command *command = graph->commands.first; command; command = command->next) enqueue(stream, *command);
    return 0;
}

int cuGraphDestroy(Graph *graph) {
    for (Command *command = graph->destructors.first; command; command = command->next) execute(command);
    return 0;
}

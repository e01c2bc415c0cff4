/* Collectives on the streams and in the graphs of the stand-in for the CUDA driver, on three ranks. */
#include <assert.h>
#include <dpucoll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../lab/cuda_stand_in.h"

#define OK(call) assert((call) == 0 || !fputs(dpucoll_last_error(), stderr))

/* The large one has more pieces than the staging has slots. */
enum { RANKS = 3, SMALL = 5, LARGE = 3000001 };

typedef struct {
    Stream *driver;
    dpucoll_stream *library;
} Lane;

static dpucoll_team *world;
static dpucoll_request *requests[32];
static int posted;
static int32_t rank, values[LARGE];

static Lane new_lane(void) {
    Lane lane;
    OK(cuStreamCreateWithPriority(&lane.driver, 0, 0));
    OK(dpucoll_stream_cuda(lane.driver, &lane.library));
    return lane;
}

static uint64_t allocate(size_t count) {
    uint64_t buffer;
    OK(cuMemAlloc_v2(&buffer, count * sizeof *values));
    return buffer;
}

static void fill(uint64_t buffer, size_t count, int32_t first) {
    for (size_t i = 0; i < count; i++) values[i] = first + i % 1000;
    OK(cuMemcpyHtoD_v2(buffer, values, count * sizeof *values));
}

static void expect(uint64_t buffer, size_t count, int32_t first, int32_t step) {
    OK(cuMemcpyDtoH_v2(values, buffer, count * sizeof *values));
    for (size_t i = 0; i < count; i++) assert(values[i] == first + step * (int32_t)(i % 1000));
}

static void enqueue(Lane lane, dpucoll_collective collective, uint32_t peer, uint64_t buffer, size_t count) {
    dpucoll_request *request;
    dpucoll_args args = dpucoll_args_new(collective, DPUCOLL_I32);
    args.flags = DPUCOLL_IN_PLACE, args.output = (void *)buffer, args.output_count = count, args.root = peer;
    OK(dpucoll_enqueue(lane.library, world, &args, &request));
    requests[posted++] = request;
}

static Graph *capture_sums(Lane lane, uint64_t small, uint64_t large) {
    Graph *graph;
    OK(cuStreamBeginCapture_v2(lane.driver, 0));
    enqueue(lane, DPUCOLL_ALLREDUCE, 0, small, SMALL);
    enqueue(lane, DPUCOLL_ALLREDUCE, 0, large, LARGE);
    enqueue(lane, DPUCOLL_ALLREDUCE, 0, small, SMALL);
    OK(cuStreamEndCapture(lane.driver, &graph));
    return graph;
}

static void replays(void) {
    Lane lane = new_lane();
    uint64_t small = allocate(SMALL), large = allocate(LARGE);
    enqueue(lane, DPUCOLL_ALLREDUCE, 0, large, LARGE);
    OK(cuStreamSynchronize(lane.driver));
    int pins = stand_in_pins();
    Graph *graphs[] = {capture_sums(lane, small, large), capture_sums(lane, small, large)};
    for (int round = 0; round < 6; round++) {
        fill(small, SMALL, round + rank), fill(large, LARGE, round - rank);
        OK(cuGraphLaunch(graphs[round % 3 == 2], lane.driver));
        enqueue(lane, DPUCOLL_ALLREDUCE, 0, large, LARGE);
        OK(cuStreamSynchronize(lane.driver));
        expect(small, SMALL, 9 * (round + 1), 9), expect(large, LARGE, 9 * (round - 1), 9);
    }
    OK(cuGraphDestroy(graphs[0]) || cuGraphDestroy(graphs[1]));
    while (stand_in_pins() > pins) usleep(1000);
    dpucoll_stream_free(lane.library);
}

/* Every rank sends first. The last receives into host memory. */
static void ring(void) {
    Lane out = new_lane(), in = new_lane();
    uint64_t sent = allocate(LARGE), received = allocate(LARGE);
    uint32_t next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    fill(sent, LARGE, rank);
    enqueue(out, DPUCOLL_SEND, next, sent, LARGE);
    if (next) {
        enqueue(in, DPUCOLL_RECEIVE, previous, received, LARGE);
    } else {
        dpucoll_args args = dpucoll_args_new(DPUCOLL_RECEIVE, DPUCOLL_I32);
        args.output = values, args.output_count = LARGE, args.root = previous;
        OK(dpucoll_run(world, &args) || cuMemcpyHtoD_v2(received, values, sizeof values));
    }
    OK(cuStreamSynchronize(out.driver) || cuStreamSynchronize(in.driver));
    expect(received, LARGE, previous, 1);
    dpucoll_stream_free(out.library), dpucoll_stream_free(in.library);
}

static void failed_replay(void) {
    Lane lane = new_lane();
    Graph *graph = capture_sums(lane, allocate(SMALL), allocate(LARGE));
    if (rank) {
        OK(dpucoll_team_abort(world));
        pause();
    }
    OK(cuGraphLaunch(graph, lane.driver) || cuStreamSynchronize(lane.driver));
}

int main(void) {
    dpucoll_session *session;
    OK(dpucoll_session_open(NULL, &session));
    OK(dpucoll_team_world(session, &world));
    rank = dpucoll_team_rank(world);
    if (getenv("FAILS")) {
        failed_replay();
    } else {
        replays(), ring();
        while (posted) OK(dpucoll_wait(requests[--posted]));
    }
    puts("passed");
    dpucoll_team_free(world), dpucoll_session_free(session);
}

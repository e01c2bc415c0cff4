/* dpucoll: collectives that an agent finishes while the host computes.
 *
 * Any thread may make any call. A request or a persistent operation is for one thread at a time, and
 * threads that post to one team must agree on an order. Handles may be freed in any order, and
 * freeing NULL does nothing.
 *
 * An error from posting has posted nothing. An error from waiting has failed the whole team, on every
 * rank, and leaves outputs undefined; other teams go on. */
#ifndef DPUCOLL_H
#define DPUCOLL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add values to each list. */
typedef int32_t dpucoll_status;
enum {
  DPUCOLL_OK = 0,
  DPUCOLL_INVALID_ARGUMENT = 1,
  DPUCOLL_AGENT_UNAVAILABLE = 2,
  DPUCOLL_MISMATCH = 3,
  DPUCOLL_RANK_LOST = 4,
  DPUCOLL_NODE_LOST = 5,
  DPUCOLL_TIMED_OUT = 6,
  DPUCOLL_ABORTED = 7,
  DPUCOLL_LIMIT_REACHED = 8,
  DPUCOLL_MEMORY_ACCESS = 9,
  DPUCOLL_DENIED = 10,
  DPUCOLL_PROTOCOL = 11,
  DPUCOLL_SYSTEM = 12
};

/* Each has MPI's meaning, in place too. */
typedef int32_t dpucoll_collective;
enum {
  DPUCOLL_ALLREDUCE = 0,
  DPUCOLL_ALLGATHER = 1,
  DPUCOLL_ALLGATHERV = 2, /* output_blocks */
  DPUCOLL_ALLTOALL = 3,
  DPUCOLL_ALLTOALLV = 4, /* input_blocks and output_blocks */
  DPUCOLL_BARRIER = 5,
  DPUCOLL_BROADCAST = 6,
  DPUCOLL_GATHER = 7,
  DPUCOLL_GATHERV = 8, /* output_blocks, at the root */
  DPUCOLL_REDUCE = 9,
  DPUCOLL_REDUCE_SCATTER = 10,
  DPUCOLL_REDUCE_SCATTERV = 11, /* input_blocks, with no gaps and in order */
  DPUCOLL_SCATTER = 12,
  DPUCOLL_SCATTERV = 13, /* input_blocks, at the root */
  DPUCOLL_SEND = 14,     /* to root; it finishes only once the receive has been posted */
  DPUCOLL_RECEIVE = 15,  /* from root, with the send's type, count and tag */
  DPUCOLL_SCAN = 16,
  DPUCOLL_EXSCAN = 17 /* rank 0's output is left as it is */
};

typedef int32_t dpucoll_dtype;
enum {
  DPUCOLL_U8 = 0,
  DPUCOLL_I8 = 1,
  DPUCOLL_U16 = 2,
  DPUCOLL_I16 = 3,
  DPUCOLL_U32 = 4,
  DPUCOLL_I32 = 5,
  DPUCOLL_U64 = 6,
  DPUCOLL_I64 = 7,
  DPUCOLL_F16 = 8,
  DPUCOLL_BF16 = 9,
  DPUCOLL_F32 = 10,
  DPUCOLL_F64 = 11,
  DPUCOLL_F32_LOC = 12, /* struct { float value; int32_t index; } */
  DPUCOLL_I32_LOC = 13, /* struct { int32_t value; int32_t index; } */
  DPUCOLL_F64_LOC = 14, /* struct { double value; int64_t index; } */
  DPUCOLL_I64_LOC = 15, /* struct { int64_t value; int64_t index; } */
  DPUCOLL_E4M3 = 16,    /* torch's float8_e4m3fn */
  DPUCOLL_E5M2 = 17
};

/* How a sum or an average of F32 travels between nodes, in an allreduce, a reduce or a reduce-scatter. */
typedef int32_t dpucoll_wire;
enum {
  DPUCOLL_WIRE_TEAM = 0, /* as the team says, which at first is exactly */
  DPUCOLL_WIRE_EXACT = 1,
  DPUCOLL_WIRE_BF16 = 2,
  DPUCOLL_WIRE_FP8 = 3
};

typedef int32_t dpucoll_op;
enum {
  DPUCOLL_SUM = 0,
  DPUCOLL_PRODUCT = 1,
  DPUCOLL_MIN = 2,
  DPUCOLL_MAX = 3,
  DPUCOLL_AVERAGE = 4,
  DPUCOLL_LOGICAL_AND = 5,
  DPUCOLL_LOGICAL_OR = 6,
  DPUCOLL_LOGICAL_XOR = 7,
  DPUCOLL_BIT_AND = 8,
  DPUCOLL_BIT_OR = 9,
  DPUCOLL_BIT_XOR = 10,
  DPUCOLL_MINLOC = 11,
  DPUCOLL_MAXLOC = 12
};

/* There is one buffer, passed as the output. */
#define DPUCOLL_IN_PLACE 1u
/* Room for any team id, with its terminator. */
#define DPUCOLL_TEAM_ID_BYTES 320

typedef struct dpucoll_session dpucoll_session;
typedef struct dpucoll_team dpucoll_team;
typedef struct dpucoll_request dpucoll_request;
typedef struct dpucoll_persistent dpucoll_persistent;
typedef struct dpucoll_registration dpucoll_registration;
typedef struct dpucoll_stream dpucoll_stream;

/* The part of a buffer that goes to, or comes from, one rank, in elements. */
typedef struct dpucoll_block {
  uint64_t offset;
  uint64_t count;
} dpucoll_block;

/* One operation. Start from dpucoll_args_new(). Later releases add fields at the end, for which zero
 * means the behaviour of this one. A side that this rank does not use is ignored. */
typedef struct dpucoll_args {
  size_t size; /* of this structure, as the caller was compiled */
  dpucoll_collective collective;
  dpucoll_dtype dtype;
  dpucoll_op op;
  uint32_t root;
  uint32_t flags;
  uint32_t timeout_ms; /* 0: the team's */
  const void *input;
  uint64_t input_count; /* elements in the whole buffer, not in one rank's block */
  void *output;
  uint64_t output_count;
  const dpucoll_block *input_blocks; /* one for each rank; copied when posting */
  const dpucoll_block *output_blocks;
  uint64_t tag;
  const uint64_t *trigger; /* if set, the operation starts once this word is at least trigger_value */
  uint64_t trigger_value;
  uint32_t reserved; /* 0 */
  dpucoll_wire wire;
  uint64_t input_offset; /* only for an OpenCL stream: bytes into the cl_mem that is the input */
  uint64_t output_offset;
} dpucoll_args;

static inline dpucoll_args dpucoll_args_new(dpucoll_collective collective, dpucoll_dtype dtype) {
  dpucoll_args args = {sizeof args, collective, dtype, DPUCOLL_SUM, 0, 0, 0, NULL, 0, NULL, 0,
                       NULL, NULL, 0, NULL, 0, 0, DPUCOLL_WIRE_TEAM, 0, 0};
  return args;
}

const char *dpucoll_version(void);
const char *dpucoll_status_string(dpucoll_status status);
/* This thread's last error in full, valid until its next error; and the rank at fault, or -1. */
const char *dpucoll_last_error(void);
int64_t dpucoll_last_error_rank(void);

/* agent is a socket's path or host:port. NULL means DPUCOLL_AGENT, host.toml or the system's. */
dpucoll_status dpucoll_session_open(const char *agent, dpucoll_session **session);
void dpucoll_session_free(dpucoll_session *session);

/* Zeroed memory that the agent reaches fastest. Any other pointer works too. */
dpucoll_status dpucoll_alloc(dpucoll_session *session, size_t bytes, void **memory);
dpucoll_status dpucoll_free(void *memory);
/* Saves registering ordinary memory for each operation over RDMA. It must stay mapped meanwhile. */
dpucoll_status dpucoll_register(dpucoll_session *session, void *memory, size_t bytes,
                                dpucoll_registration **registration);
void dpucoll_registration_free(dpucoll_registration *registration);

/* A new team of all the ranks that the launcher started. It waits for them. */
dpucoll_status dpucoll_team_world(dpucoll_session *session, dpucoll_team **team);
/* One member makes an id, any channel shares it, and all join without waiting. name may be NULL. */
dpucoll_status dpucoll_team_id_new(dpucoll_session *session, char id[DPUCOLL_TEAM_ID_BYTES]);
dpucoll_status dpucoll_team_join(dpucoll_session *session, const char *id, uint32_t rank,
                                 uint32_t size, const char *name, dpucoll_team **team);
dpucoll_status dpucoll_team_duplicate(dpucoll_team *team, dpucoll_team **copy);
/* A rank with a negative colour gets NULL. */
dpucoll_status dpucoll_team_split(dpucoll_team *team, int32_t colour, int64_t key,
                                  dpucoll_team **part);
/* Only the listed ranks call it. */
dpucoll_status dpucoll_team_subset(dpucoll_team *team, const uint32_t *ranks, size_t count,
                                   dpucoll_team **part);
uint32_t dpucoll_team_rank(const dpucoll_team *team);
uint32_t dpucoll_team_size(const dpucoll_team *team);
/* For later operations that have no timeout of their own. 0: none. */
dpucoll_status dpucoll_team_set_timeout(dpucoll_team *team, uint32_t timeout_ms);
/* For later operations that can be compressed. All ranks call it at the same point. */
dpucoll_status dpucoll_team_set_wire(dpucoll_team *team, dpucoll_wire wire);
/* Fails the team on every rank. */
dpucoll_status dpucoll_team_abort(dpucoll_team *team);
/* After a loss, every rank that is left calls this or frees the team. They get a new team, in their old
 * order, and how many of the old team's collectives all of them completed. old_ranks is NULL, or has
 * room for the old team's size. If the new team has failed already, shrink that. */
dpucoll_status dpucoll_team_shrink(dpucoll_team *team, dpucoll_team **survivors, uint32_t *old_ranks,
                                   uint64_t *completed);
/* Every rank calls this, in order with its collectives, and keeps its number in a team that has more. Newcomers pass
 * the id to dpucoll_team_join(), with the ranks that follow. It does not wait for them. */
dpucoll_status dpucoll_team_grow(dpucoll_team *team, uint32_t newcomers, dpucoll_team **larger,
                                 char id[DPUCOLL_TEAM_ID_BYTES]);
void dpucoll_team_free(dpucoll_team *team);

/* The buffers are dpucoll's until dpucoll_wait() has returned. A small result is filled in only by a test or the wait. */
dpucoll_status dpucoll_post(dpucoll_team *team, const dpucoll_args *args, dpucoll_request **request);
/* Posts and waits. */
dpucoll_status dpucoll_run(dpucoll_team *team, const dpucoll_args *args);
/* Each operation starts when the one before has finished. The teams must share a session. */
dpucoll_status dpucoll_post_chain(dpucoll_team *const *teams, const dpucoll_args *const *args,
                                  size_t count, dpucoll_request **request);

/* All ranks set these up in one order, and may start them in any. Each start of a triggered one
 * waits for a value one higher than the last. */
dpucoll_status dpucoll_persistent_new(dpucoll_team *team, const dpucoll_args *args,
                                      dpucoll_persistent **persistent);
dpucoll_status dpucoll_persistent_start(dpucoll_persistent *persistent, dpucoll_request **request);
void dpucoll_persistent_free(dpucoll_persistent *persistent);

/* queue is a cl_command_queue. CUDA has not run on a GPU yet, and needs DPUCOLL_CUDA=1; its CUstream must outlive
 * the result. A stream is for one thread at a time, and freeing it waits for its collectives. */
dpucoll_status dpucoll_stream_opencl(void *queue, dpucoll_stream **stream);
dpucoll_status dpucoll_stream_cuda(void *cuda_stream, dpucoll_stream **stream);
void dpucoll_stream_free(dpucoll_stream *stream);
/* The buffers are cl_mems or CUDA pointers, and every rank enqueues. The collective starts after the stream's
 * earlier work, and its later work sees the result. On an error the stream goes on, and the request reports it. */
dpucoll_status dpucoll_enqueue(dpucoll_stream *stream, dpucoll_team *team, const dpucoll_args *args,
                               dpucoll_request **request);

/* Returns 1 if dpucoll_wait() would return at once, waiting up to timeout_ms for that; else 0. */
int dpucoll_test(const dpucoll_request *request, uint32_t timeout_ms);
/* Returns the operation's outcome, and frees the request. */
dpucoll_status dpucoll_wait(dpucoll_request *request);

#ifdef __cplusplus
}
#endif
#endif

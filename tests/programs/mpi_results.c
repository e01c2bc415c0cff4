/* Calls every collective in every form, and prints digests of the results. The digests must be the same
 * with and without the offload. Values are small whole numbers, so that no order of reduction rounds. */
#include <complex.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "persistent.h"

enum { MOST_RANKS = 4, LARGE = 6000, ROOM = 4 * MOST_RANKS * (LARGE + 8) };
enum { BLOCKING, IMMEDIATE, REPEATED };
static int input[ROOM], output[ROOM], world_rank, form;
static uint64_t digest;
static MPI_Comm comm;

static void absorb(const void *bytes, size_t count) {
  for (size_t i = 0; i < count; i++) digest = (digest ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
}

static void print(const char *section) {
  printf("digest of %s on rank %d: %016llx\n", section, world_rank, (unsigned long long)digest);
  digest = 1;
}

static void fill(int round) {
  for (int i = 0; i < ROOM; i++) input[i] = i % 89 + 100 * world_rank + round, output[i] = i % 7 - world_rank;
}

/* `kept` says how much of the output is defined afterwards. */
#define RUN(kept, name, immediate, ...)                                      \
  do {                                                                       \
    MPI_Request request = MPI_REQUEST_NULL;                                  \
    if (form == REPEATED) PERSISTENT(name)(__VA_ARGS__, comm, MPI_INFO_NULL, &request); \
    for (int round = 0; round <= (form == REPEATED); round++) {              \
      fill(round);                                                           \
      if (form == BLOCKING) MPI_##name(__VA_ARGS__, comm);                   \
      else if (form == IMMEDIATE) MPI_##immediate(__VA_ARGS__, comm, &request); \
      else MPI_Start(&request);                                              \
      MPI_Wait(&request, MPI_STATUS_IGNORE);                                 \
      absorb(output, (kept) * sizeof(int));                                  \
    }                                                                        \
    if (form == REPEATED) MPI_Request_free(&request);                        \
  } while (0)

/* Each rank describes a pair of ints in its own way: as they lie, with a gap, or back to front. */
static MPI_Datatype pair(int way) {
  MPI_Datatype type;
  if (way % 3 == 0) MPI_Type_contiguous(2, MPI_INT, &type);
  else if (way % 3 == 1) MPI_Type_vector(2, 1, 2, MPI_INT, &type);
  else MPI_Type_indexed(2, (int[]){1, 1}, (int[]){1, 0}, MPI_INT, &type);
  MPI_Type_commit(&type);
  return type;
}

static void every_collective(int n, int in_place) {
  int rank, size, counts[MOST_RANKS], places[MOST_RANKS], swaps[MOST_RANKS];
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  for (int peer = 0; peer < size; peer++) {
    counts[peer] = peer == 1 ? 0 : n + peer;
    swaps[peer] = (peer + rank) % 3 ? n : 1;
    places[peer] = (size - 1 - peer) * (n + 5);
  }
  int root = size - 1, is_root = rank == root, all = 3 * size * (n + 5);
  MPI_Datatype s = pair(rank), r = pair(rank + 1);
  /* What counts only at the root is nonsense elsewhere. */
  MPI_Datatype root_type = is_root ? r : MPI_DATATYPE_NULL;
  void *from = in_place ? MPI_IN_PLACE : input, *root_from = is_root ? from : input;
  void *root_output = is_root ? output : NULL, *scattered = in_place && is_root ? MPI_IN_PLACE : output;

  RUN(all, Bcast, Ibcast, output, n, s, root);
  RUN(all, Allreduce, Iallreduce, from, output, n, MPI_INT, MPI_SUM);
  RUN(all, Reduce, Ireduce, root_from, root_output, n, MPI_INT, MPI_MAX, root);
  RUN(n, Reduce_scatter_block, Ireduce_scatter_block, from, output, n, MPI_INT, MPI_SUM);
  RUN(counts[rank], Reduce_scatter, Ireduce_scatter, from, output, counts, MPI_INT, MPI_MIN);
  RUN(all, Scan, Iscan, from, output, n, MPI_INT, MPI_SUM);
  RUN(rank ? n : 0, Exscan, Iexscan, from, output, n, MPI_INT, MPI_MAX);
  RUN(all, Allgather, Iallgather, from, n, s, output, n, r);
  RUN(all, Allgatherv, Iallgatherv, from, counts[rank], s, output, counts, places, r);
  RUN(all, Alltoall, Ialltoall, from, n, s, output, n, r);
  RUN(all, Alltoallv, Ialltoallv, from, swaps, places, s, output, swaps, places, r);
  RUN(all, Gather, Igather, root_from, 2 * n, MPI_INT, root_output, n, root_type, root);
  RUN(all, Gatherv, Igatherv, root_from, counts[rank], s, root_output, counts, places, root_type, root);
  RUN(all, Scatter, Iscatter, input, n, root_type, scattered, n, s, root);
  RUN(all, Scatterv, Iscatterv, input, counts, places, root_type, scattered, counts[rank], s, root);
  MPI_Barrier(comm);
  MPI_Type_free(&s);
  MPI_Type_free(&r);
}

#define REDUCE(type, datatype, op, value)                   \
  do {                                                      \
    type in[5], out[5];                                     \
    memset(in, 0, sizeof in), memset(out, 0, sizeof out);   \
    for (int i = 0; i < 5; i++) value;                      \
    MPI_Allreduce(in, out, 5, datatype, op, comm);          \
    absorb(out, sizeof out);                                \
  } while (0)
#define NUMBER(type, datatype)                                                              \
  for (int op = 0; op < ((type)0.5 ? 4 : 10); op++) REDUCE(type, datatype, ops[op], in[i] = i ^ world_rank)
#define LOCATED(type, datatype)                                                             \
  for (int op = 10; op < 12; op++)                                                          \
  REDUCE(struct { type value; int index; }, datatype, ops[op], (in[i].value = i * world_rank % 3, in[i].index = 1 - world_rank))

static void every_type(void) {
  MPI_Op ops[] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_LAND,   MPI_LOR,
                  MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MINLOC, MPI_MAXLOC};
  NUMBER(uint8_t, MPI_UINT8_T); NUMBER(signed char, MPI_SIGNED_CHAR); NUMBER(short, MPI_SHORT);
  NUMBER(unsigned, MPI_UNSIGNED); NUMBER(long, MPI_LONG); NUMBER(uint64_t, MPI_UNSIGNED_LONG_LONG);
  NUMBER(float, MPI_FLOAT); NUMBER(double, MPI_DOUBLE);
  LOCATED(float, MPI_FLOAT_INT); LOCATED(int, MPI_2INT); LOCATED(double, MPI_DOUBLE_INT); LOCATED(long, MPI_LONG_INT);
  REDUCE(double complex, MPI_C_DOUBLE_COMPLEX, MPI_SUM, in[i] = i + world_rank * I);
  REDUCE(float complex, MPI_C_FLOAT_COMPLEX, MPI_SUM, in[i] = i + world_rank * I);
}

static void odd_buffers(void) {
  MPI_Aint address;
  MPI_Datatype absolute;
  MPI_Request request;
  fill(0);
  MPI_Get_address(output + 9, &address);
  MPI_Type_create_hindexed(1, (int[]){5}, &address, MPI_INT, &absolute);
  MPI_Type_commit(&absolute);
  MPI_Ibcast(MPI_BOTTOM, 1, absolute, 1, comm, &request);
  MPI_Type_free(&absolute);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  /* The input lies in a gap of the output, one of whose displacements is negative. */
  MPI_Allgatherv(output + 52, 2, MPI_INT, output + 50, (int[]){2, 2, 2, 2}, (int[]){-9, 9, 0, 20}, MPI_INT, comm);
  absorb(output, 400);
}

static void exclusive_or(void *in, void *inout, int *count, MPI_Datatype *type) {
  for (int i = 0; i < *count; i++) ((int *)inout)[i] ^= ((int *)in)[i];
}

static void left_to_mpi(MPI_Comm half) {
  MPI_Op op;
  MPI_Comm inter;
  fill(0);
  MPI_Op_create(exclusive_or, 1, &op);
  MPI_Allreduce(input, output, 9, MPI_INT, op, comm);
  MPI_Intercomm_create(half, 0, comm, 1 - world_rank % 2, 0, &inter);
  MPI_Allreduce(input, output + 20, 9, MPI_INT, MPI_SUM, inter);
  MPI_Intercomm_merge(inter, world_rank % 2, &comm);
  MPI_Allgather(input, 1, MPI_INT, output + 30, 1, MPI_INT, comm);
  absorb(output, 400);
}

int main(int argc, char **argv) {
  static char buffer[1 << 16];
  setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(comm = MPI_COMM_WORLD, &world_rank);
  for (form = BLOCKING; form <= REPEATED; form++)
    for (int i = 0; i < 6; i++) every_collective((int[]){0, 3, LARGE}[i / 2], i % 2);
  print("the collectives");
  every_type();
  print("the types");
  odd_buffers();
  print("odd buffers");

  MPI_Comm others[5] = {MPI_COMM_SELF};
  MPI_Request request;
  MPI_Comm_split(comm, world_rank % 2, 0, &others[1]);
  MPI_Cart_create(comm, 2, (int[]){2, 2}, (int[]){0, 0}, 0, &others[2]);
  MPI_Cart_sub(others[2], (int[]){0, 1}, &others[3]);
  MPI_Comm_idup(comm, &others[4], &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  left_to_mpi(others[1]);
  print("what is left to MPI");
  for (int i = form = BLOCKING; i < 5; i++) {
    comm = others[i];
    every_collective(5, 0);
    if (i) MPI_Comm_free(&comm);
  }
  print("other communicators");
  return MPI_Finalize();
}

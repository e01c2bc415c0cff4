/* mpi_node SCENARIO: what the default settings must give on full nodes, and when things go wrong. */
#define _GNU_SOURCE
#include <assert.h>
#include <fenv.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { LARGE = 4 << 20, THREADS = 5 };
static int rank, size;

static void full_node(void) {
  int *in = malloc(4 << 18), *out = malloc(4 << 18);
  for (int count = 2; count <= 1 << 18; count *= 50) {
    int each = count / size + 1, root = count % size;
    for (int i = 0; i < count; i++) in[i] = i + rank;
    MPI_Allreduce(in, out, count, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < count; i++) assert(out[i] == i * size + size * (size - 1) / 2);
    MPI_Barrier(WORLD);
    MPI_Bcast(in, count, MPI_INT, root, WORLD);
    for (int i = 0; i < count; i++) assert(in[i] == i + root);
    for (int i = 0; i < each * size; i++) in[i] = i * size + rank;
    MPI_Alltoall(in, each, MPI_INT, out, each, MPI_INT, WORLD);
    for (int i = 0; i < each * size; i++) assert(out[i] == (rank * each + i % each) * size + i / each);
  }
}

static void expect_error(int code) {
  char text[MPI_MAX_ERROR_STRING];
  int length;
  assert(code != MPI_SUCCESS);
  MPI_Error_string(code, text, &length);
  printf("failed: %s\n", text);
}

/* Rank 1 passes another count than the others. */
static void disagreement(void) {
  static int values[200000];
  int pairs[][2] = {{3, 4}, {3, 200000}, {100000, 100001}, {0, 1}};
  for (int pair = 0; pair < 5; pair++) {
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    if (pair < 4) expect_error(MPI_Bcast(values, pairs[pair][rank == 1], MPI_INT, 0, comm));
    else MPI_Ibcast(values, 5 + (rank == 1), MPI_INT, 0, comm, &request), expect_error(MPI_Wait(&request, MPI_STATUS_IGNORE));
    assert(MPI_Barrier(comm) != MPI_SUCCESS);
  }
  MPI_Barrier(WORLD);
}

static void sum_disagreement(void) {
  int values[3] = {0};
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  expect_error(MPI_Allreduce(MPI_IN_PLACE, values, 2 + (rank >= size / 2), MPI_INT, MPI_SUM, WORLD));
}

/* Such a sum goes in pieces. A posted one does not, and must have the same bits. */
enum { HUGE_COUNT = (2 << 20) + 13 };
static void check_huge_sum(MPI_Comm comm, int ranks) {
  size_t bytes = 4 * HUGE_COUNT;
  float *own = malloc(bytes), *whole = malloc(bytes), *total = malloc(bytes);
  MPI_Request request;
  for (int i = 0; i < HUGE_COUNT; i++) own[i] = i % 2 ? 1.0f / (1 + (i * 7 + rank * 131) % 1013) : i / 8 + rank;
  MPI_Iallreduce(own, whole, HUGE_COUNT, MPI_FLOAT, MPI_SUM, comm, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Allreduce(own, total, HUGE_COUNT, MPI_FLOAT, MPI_SUM, comm);
  MPI_Allreduce(MPI_IN_PLACE, own, HUGE_COUNT, MPI_FLOAT, MPI_SUM, comm);
  for (int i = 0; i < HUGE_COUNT; i += 2) assert(total[i] == i / 8 * ranks + ranks * (ranks - 1) / 2);
  assert(!memcmp(total, whole, bytes) && !memcmp(total, own, bytes));
}

/* On two nodes of four ranks. Of the first five, one is alone on its node. */
static void huge_sum(void) {
  MPI_Comm five;
  MPI_Comm_split(WORLD, rank < 5, 0, &five);
  if (rank < 5) check_huge_sum(five, 5);
  check_huge_sum(WORLD, size);
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  expect_error(MPI_Allreduce(MPI_IN_PLACE, calloc(HUGE_COUNT, 4), HUGE_COUNT / (rank < 4 ? 8 : 1), MPI_FLOAT, MPI_SUM, WORLD));
}

static void die_before(int count) {
  int *values = calloc(count, 4);
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, WORLD);
  usleep(200000);
  if (rank == 1) raise(SIGKILL);
  expect_error(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, WORLD));
  fflush(stdout);
  sleep(1);
  _exit(0);
}

static void death_before_small(void) { die_before(1); }
static void death_before_large(void) { die_before(LARGE / 4); }

static void *sum_again_and_again(void *comm) {
  enum { COUNT = 60000 };
  float *own = malloc(4 * COUNT), *first = malloc(4 * COUNT), *total = malloc(4 * COUNT);
  for (int i = 0; i < COUNT; i++) own[i] = 1.0f / (1 + (i * 7 + rank * 131) % 1013);
  for (int call = 0; call < 40; call++) {
    MPI_Allreduce(own, call ? total : first, COUNT, MPI_FLOAT, MPI_SUM, *(MPI_Comm *)comm);
    assert(!call || !memcmp(first, total, 4 * COUNT));
  }
  return first;
}

/* More threads than a rank has rooms, so the agent does some of the calls. */
static void threads(void) {
  MPI_Comm comms[THREADS];
  pthread_t all[THREADS];
  void *results[THREADS];
  for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = 0; i < THREADS; i++) pthread_create(&all[i], NULL, sum_again_and_again, &comms[i]);
  for (int i = 0; i < THREADS; i++) pthread_join(all[i], &results[i]), assert(!memcmp(results[0], results[i], 240000));
}

/* 1 + 2^-30 is 1 unless it is rounded up. On x86, a sum of subnormals is 0 where they are flushed. */
static void float_modes(void) {
  float *own = malloc(4 * LARGE), *sum = malloc(4 * LARGE);
  for (int i = 0; i < LARGE; i++) own[i] = i % 2 ? 0x1p-140f : rank ? 0x1p-30f : 1;
  for (int is_set = 0; is_set < 4; is_set++) {
    fesetround(is_set & 1 ? FE_UPWARD : FE_TONEAREST);
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8040) | (is_set & 2 ? 0x8040 : 0));
#else
    if (is_set & 2) break;
#endif
    for (int count = 2; count <= LARGE; count *= 128) {
      for (int is_blocking = 0; is_blocking < 2; is_blocking++) {
        MPI_Request request = MPI_REQUEST_NULL;
        int tiny;
        if (is_blocking) MPI_Allreduce(own, sum, count, MPI_FLOAT, MPI_SUM, WORLD);
        else MPI_Iallreduce(own, sum, count, MPI_FLOAT, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memcpy(&tiny, &sum[count - 1], 4);
        assert((sum[count - 2] > 1) == (is_set & 1) && (tiny == 0) == !!(is_set & 2));
      }
    }
  }
}

/* Rank 0 is stopped as soon as it has posted, and goes on only when every other rank has its result. */
static void frozen_poster(void) {
  int pid = getpid(), sum = 1;
  MPI_Request request;
  MPI_Comm others;
  MPI_Comm_split(WORLD, rank > 0, 0, &others);
  MPI_Bcast(&pid, 1, MPI_INT, 0, WORLD);
  usleep(rank * 20000);
  MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
  if (!rank) raise(SIGSTOP);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  assert(sum == size);
  if (rank) MPI_Barrier(others);
  for (int is_awake = 0; rank == 1 && !is_awake; usleep(10000)) kill(pid, SIGCONT), MPI_Iprobe(0, 0, WORLD, &is_awake, MPI_STATUS_IGNORE);
  if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
  if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 0's send needs rank 1's MPI to move, while that waits in the collective. */
static void other_traffic(void) {
  char *bytes = calloc(LARGE, 1);
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 1) MPI_Irecv(bytes, LARGE, MPI_CHAR, 0, 0, WORLD, &request);
  if (rank == 0) usleep(50000), MPI_Ssend(bytes, LARGE, MPI_CHAR, 1, 0, WORLD);
  MPI_Barrier(WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* A handle that is freed may come back as another datatype, or as a communicator of other ranks. */
static void reused_handles(void) {
  for (int round = 0; round < 8; round++) {
    int values[8] = {0}, sum = 1, ranks;
    MPI_Datatype type;
    MPI_Comm comm;
    MPI_Type_vector(2, 1, 1 + round % 3, MPI_INT, &type), MPI_Type_commit(&type);
    values[1 + round % 3] = !rank;
    MPI_Bcast(values, 1, type, 0, WORLD);
    MPI_Comm_split(WORLD, round % 2 && rank == 0, 0, &comm), MPI_Comm_size(comm, &ranks);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    assert(values[1 + round % 3] == 1 && sum == ranks);
    MPI_Type_free(&type), MPI_Comm_free(&comm);
  }
}

/* Calls that differ only in what their lists hold, or in lists that MPI says to ignore. */
static void changed_lists(void) {
  enum { MOST = 16 };
  int counts[MOST], places[MOST], *rubbish = (int *)8;
  MPI_Datatype types[MOST];
  for (int round = 0; round < 12; round++) {
    int width = round & 2 ? 4 : 2, count = round & 4 ? 2 : 1, gap = round & 8 ? 16 : 8;
    unsigned char sent[16 * MOST], got[16 * MOST] = {0};
    for (int peer = 0; peer < size; peer++)
      counts[peer] = count, places[peer] = gap * peer, types[peer] = width == 4 ? MPI_INT : MPI_SHORT;
    for (int i = 0; i < gap * size; i++) sent[i] = 1 + round + rank * size + i / gap;
    MPI_Alltoallw(sent, counts, places, types, got, counts, places, types, WORLD);
    for (int i = 0; i < gap * size; i++) assert(got[i] == (i % gap < width * count ? 1 + round + i / gap * size + rank : 0));
    int *own[] = {round & 1 ? rubbish : counts, round & 1 ? rubbish : places};
    MPI_Alltoallv(MPI_IN_PLACE, own[0], own[1], MPI_BYTE, got, counts, places, MPI_BYTE, WORLD);
    for (int peer = 0; peer < size; peer++) assert(got[gap * peer] == sent[gap * peer]);
  }
}

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
#define SCENARIO(name) if (!strcmp(argv[1], #name)) name(), printf("%s is right\n", #name)
  SCENARIO(full_node); SCENARIO(disagreement); SCENARIO(sum_disagreement); SCENARIO(death_before_small);
  SCENARIO(death_before_large); SCENARIO(threads); SCENARIO(float_modes); SCENARIO(frozen_poster);
  SCENARIO(other_traffic); SCENARIO(reused_handles); SCENARIO(huge_sum); SCENARIO(changed_lists);
  return MPI_Finalize();
}

/* mpi_solver SCENARIO: the small reductions that solvers make, across nodes. */
#include <assert.h>
#include <complex.h>
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#if OMPI_MAJOR_VERSION == 4
#include <mpi-ext.h>
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif

#define WORLD MPI_COMM_WORLD
enum { BLOCKING, IMMEDIATE, PERSISTENT, FORMS };
static int rank, size;

static MPI_Request start(int form, const void *in, void *out, int count, MPI_Datatype type, MPI_Op op) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (form == BLOCKING) MPI_Allreduce(in, out, count, type, op, WORLD);
  if (form == IMMEDIATE) MPI_Iallreduce(in, out, count, type, op, WORLD, &request);
  if (form == PERSISTENT) MPI_Allreduce_init(in, out, count, type, op, WORLD, MPI_INFO_NULL, &request), MPI_Start(&request);
  return request;
}

static void finish(MPI_Request request) {
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
}

/* Of such different sizes that any other order of adding gives other bits. */
static double term(int owner, int index) {
  return (1 + (owner * 37 + index * 11) % 101) / 7.0 * (1 << (owner * 5 + index) % 23) * (owner % 2 ? -1 : 1);
}

static void bits(void) {
  uint64_t digest = 1;
  for (int count = 1; count <= 125; count *= 5) {
    double in[125], out[FORMS][125];
    for (int form = 0; form < FORMS; form++) {
      for (int i = 0; i < count; i++) out[form][i] = in[i] = term(rank, i);
      finish(start(form, count == 5 ? MPI_IN_PLACE : in, out[form], count, MPI_DOUBLE, MPI_SUM));
      assert(!memcmp(out[0], out[form], 8 * count));
    }
    for (int i = 0; i < count; i++) {
      long double exact = 0;
      for (int owner = 0; owner < size; owner++) exact += term(owner, i);
      assert(out[0][i] - exact < 1e-6 && exact - out[0][i] < 1e-6);
    }
    for (int i = 0; i < 8 * count; i++) digest = (digest ^ ((uint8_t *)out[0])[i]) * 0x100000001b3;
  }
  printf("digest %016llx\n", (unsigned long long)digest);
}

/* x becomes a x + b. Composing two does not commute. */
struct map {
  double complex a, b;
};
static MPI_Datatype expected_type;

static void compose(void *in, void *inout, int *count, MPI_Datatype *type) {
  struct map *first = in, *second = inout;
  assert(*type == expected_type);
  for (int i = 0; i < *count; i++) second[i] = (struct map){first[i].a * second[i].a, second[i].a * first[i].b + second[i].b};
}

static struct map map_of(int owner, int index) {
  return (struct map){owner % 2 ? I : 2, owner + index * I};
}

static void user_op(void) {
  for (int form = 0; form < FORMS; form++) {
    struct map own[2] = {map_of(rank, 0), map_of(rank, 1)}, all[2];
    MPI_Datatype type;
    MPI_Op op;
    MPI_Type_contiguous(2, MPI_C_DOUBLE_COMPLEX, &type), MPI_Type_commit(&type);
    MPI_Op_create(compose, 0, &op);
    expected_type = type;
    MPI_Request request = start(form, own, all, 2, type, op);
    MPI_Op_free(&op), MPI_Type_free(&type);
    assert(op == MPI_OP_NULL && type == MPI_DATATYPE_NULL);
    finish(request);
    for (int i = 0; i < 2; i++) {
      double complex x = 1;
      for (int owner = 0; owner < size; owner++) x = map_of(owner, i).a * x + map_of(owner, i).b;
      assert(all[i].a + all[i].b == x);
    }
  }
}

static void restarts(void) {
  int in[2], out[2];
  MPI_Request requests[2];
  for (int i = 0; i < 2; i++) MPI_Allreduce_init(in + i, out + i, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, requests + i);
  for (int round = 0; round < 20; round++) {
    in[0] = round, in[1] = -rank;
    MPI_Start(requests), MPI_Start(requests + 1);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    assert(out[0] == round * size && out[1] == -size * (size - 1) / 2);
  }
  MPI_Request_free(requests), MPI_Request_free(requests + 1);
}

/* Every rank stops as soon as it has posted, and the first test that it makes afterwards must succeed. */
static void frozen(void) {
  double own = rank + 1, all;
  int is_done;
  char command[80];
  sprintf(command, "(sleep 2; kill -CONT %d) &", getpid());
  assert(!system(command));
  MPI_Request request = start(IMMEDIATE, &own, &all, 1, MPI_DOUBLE, MPI_SUM);
  raise(SIGSTOP);
  MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  assert(is_done && all == size * (size + 1) / 2);
}

/* More at once than the node has slots for, between calls that every rank posts for itself. */
static void many(void) {
  enum { CALLS = 300 };
  static long in[CALLS], out[CALLS], large[2][4 << 18];
  MPI_Request requests[CALLS + 1];
  for (int round = 0; round < 3; round++) {
    for (int i = 0; i < CALLS; i++) {
      in[i] = (rank + 1) * (i + round);
      requests[i] = start(IMMEDIATE, in + i, out + i, 1, MPI_LONG, MPI_SUM);
      if (i == 7) large[0][9] = rank, requests[CALLS] = start(IMMEDIATE, large[0], large[1], 4 << 18, MPI_LONG, MPI_MAX);
    }
    for (int i = 0; i <= CALLS; i++) finish(requests[rank % 2 ? i : CALLS - i]);
    for (int i = 0; i < CALLS; i++) assert(out[i] == (i + round) * size * (size + 1) / 2);
    assert(large[1][9] == size - 1);
  }
}

static void expect_failure(int count, MPI_Op op) {
  double in[2] = {0}, out[2];
  MPI_Request request;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  assert(MPI_Iallreduce(in, out, count, MPI_DOUBLE, op, WORLD, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE));
}

static void one_rank_differs(void) { expect_failure(1 + (rank == 1), MPI_SUM); }

static void one_node_differs(void) { expect_failure(1, rank < size / 2 ? MPI_SUM : MPI_MAX); }

static void one_rank_dies(void) {
  if (rank == size - 1) usleep(300000), raise(SIGKILL);
  expect_failure(1, MPI_SUM);
  printf("the wait failed\n"), fflush(stdout), sleep(1), _exit(0);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
#define SCENARIO(name) for (int i = 1; i < argc; i++) if (!strcmp(argv[i], #name)) name(), printf("%s is right\n", #name)
  SCENARIO(bits); SCENARIO(user_op); SCENARIO(restarts); SCENARIO(frozen); SCENARIO(many);
  SCENARIO(one_rank_differs); SCENARIO(one_node_differs); SCENARIO(one_rank_dies);
  return MPI_Finalize();
}

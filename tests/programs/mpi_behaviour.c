/* mpi_behaviour SCENARIO, on two ranks: how offloaded calls behave, apart from their results. */
#include <assert.h>
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "persistent.h"

#define WORLD MPI_COMM_WORLD
enum { LARGE = 4 << 20 };
static int rank;

/* Completes all four requests with one of MPI's nine ways, and counts how often each was reported. */
static void complete(int way, MPI_Request *requests) {
  int seen[4] = {0}, left = 4, flag = 1, count, index[4];
  MPI_Status statuses[4];
  while (left) {
    count = 1, index[0] = 4 - left;
    switch (way) {
    case 0: MPI_Wait(&requests[index[0]], statuses); break;
    case 1: MPI_Test(&requests[index[0]], &flag, statuses); break;
    case 2: MPI_Waitany(4, requests, index, statuses); break;
    case 3: MPI_Testany(4, requests, index, &flag, statuses); break;
    case 4: MPI_Waitsome(4, requests, &count, index, statuses); break;
    case 5: MPI_Testsome(4, requests, &count, index, statuses); break;
    case 6: MPI_Request_get_status(requests[index[0]], &flag, statuses);
      if (flag) MPI_Wait(&requests[index[0]], statuses);
      break;
    default:
      if (way == 7) MPI_Waitall(4, requests, statuses);
      else MPI_Testall(4, requests, &flag, statuses);
      for (count = 0; count < 4; count++) index[count] = count;
    }
    for (int i = 0; flag && i < count; i++, left--) {
      assert(!seen[index[i]]++ && requests[index[i]] == MPI_REQUEST_NULL);
      assert(index[i] != 1 || statuses[i].MPI_TAG == 77);
    }
  }
}

static void requests(void) {
  for (int way = 0; way < 9; way++) {
    int sum = rank + 1, got = -1;
    MPI_Request all[4];
    usleep(rank * 3000);
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &all[0]);
    MPI_Irecv(&got, 1, MPI_INT, 1 - rank, 77, WORLD, &all[1]);
    MPI_Ibarrier(WORLD, &all[2]);
    MPI_Isend(&way, 1, MPI_INT, 1 - rank, 77, WORLD, &all[3]);
    complete(way, all);
    assert(sum == 3 && got == way);
  }
}

/* Each step hangs unless a rank keeps polling MPI while it waits for us, or unless posting never blocks. */
static void progress(void) {
  char *message = calloc(LARGE, 4);
  MPI_Request request, barrier;
  for (int blocks = 0; blocks < 2; blocks++) {
    if (rank) MPI_Irecv(message, LARGE, MPI_INT, 0, 0, WORLD, &request);
    else usleep(50000), MPI_Ssend(message, LARGE, MPI_INT, 1, 0, WORLD);
    if (blocks) MPI_Barrier(WORLD);
    else MPI_Ibarrier(WORLD, &barrier), MPI_Wait(&barrier, MPI_STATUS_IGNORE);
    if (rank) MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  MPI_Comm fresh;
  MPI_Comm_dup(WORLD, &fresh);
  if (rank) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Ibarrier(fresh, &barrier);
  if (!rank) MPI_Ssend(NULL, 0, MPI_INT, 1, 0, WORLD);
  MPI_Wait(&barrier, MPI_STATUS_IGNORE);
}

static void *repeat(void *comm) {
  for (int round = 0; round < 200; round++) {
    int values[2] = {round, round};
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm, &request);
    MPI_Allreduce(MPI_IN_PLACE, values + 1, 1, MPI_INT, MPI_PROD, *(MPI_Comm *)comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    assert(values[0] == 2 * round && values[1] == round * round);
    /* MPI gives this the handle that another thread's collective has just given back. */
    MPI_Irecv(values, 1, MPI_INT, 1 - rank, 0, *(MPI_Comm *)comm, &request);
    MPI_Send(&round, 1, MPI_INT, 1 - rank, 0, *(MPI_Comm *)comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    assert(values[0] == round);
  }
  return NULL;
}

static void threads(void) {
  MPI_Comm comms[3];
  pthread_t started[3];
  for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = 0; i < 3; i++) pthread_create(&started[i], NULL, repeat, &comms[i]);
  for (int i = 0; i < 3; i++) pthread_join(started[i], NULL);
}

/* No MPI reduces a derived type with its own ops, so this has no reference but arithmetic. */
static void derived(void) {
  double values[6] = {1, 2, 3, 4, 5, 6};
  MPI_Datatype type;
  MPI_Type_vector(3, 1, 1 + rank, MPI_DOUBLE, &type);
  MPI_Type_commit(&type);
  MPI_Allreduce(MPI_IN_PLACE, values, 1, type, MPI_SUM, WORLD);
  assert(!memcmp(values, rank ? (double[]){2, 2, 5, 4, 8, 6} : (double[]){2, 5, 8, 4, 5, 6}, sizeof values));
}

static int handled;
static void handler(MPI_Comm *comm, int *code, ...) { handled++; }

static void errors(void) {
  MPI_Errhandler counting;
  MPI_Comm_create_errhandler(handler, &counting);
  for (int way = 0; way < 3; way++) {
    int values[2] = {0}, code, class, length;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm comm;
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, counting);
    if (way) MPI_Iallreduce(MPI_IN_PLACE, values, 1 + rank, MPI_INT, MPI_SUM, comm, &requests[1]);
    if (way == 0) code = MPI_Allreduce(MPI_IN_PLACE, values, 1 + rank, MPI_INT, MPI_SUM, comm);
    else if (way == 1) code = MPI_Wait(&requests[1], statuses);
    else {
      assert(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && statuses[0].MPI_ERROR == MPI_SUCCESS);
      code = statuses[1].MPI_ERROR;
    }
    MPI_Error_class(code, &class);
    MPI_Error_string(code, text, &length);
    assert(class != MPI_SUCCESS && handled == way + 1 && strstr(text, "rank 1 passed allreduce of 2 i32"));
  }
}

static int is_stopped(pid_t process) {
  char path[40], state = 0;
  sprintf(path, "/proc/%d/stat", process);
  FILE *file = fopen(path, "r");
  assert(fscanf(file, "%*d %*s %c", &state) == 1);
  fclose(file);
  return state == 'T';
}

/* A child of the rank wakes it only once the result is in its memory. */
static void watch(pid_t process, const float *output, const float *wanted, size_t bytes) {
  char path[40];
  float *copy = calloc(bytes + 1, 1);
  sprintf(path, "/proc/%d/mem", process);
  int memory = open(path, O_RDONLY);
  for (alarm(100); !is_stopped(process) || memcmp(copy, wanted, bytes); usleep(2000))
    assert(pread(memory, copy, bytes, (off_t)output) == bytes);
  kill(process, SIGCONT);
  _exit(0);
}

enum { ALLREDUCE, SCAN, EXSCAN, ALLTOALLW, HALO, PERSISTENT_HALO, WAYS };

static float input_at(int rank, int i) { return i % 1000 + 2000 * rank + 1; }

static float result_at(int way, int i, int half) {
  switch (way) {
  case ALLREDUCE: return input_at(0, i) + input_at(1, i);
  case SCAN: return input_at(0, i) + rank * input_at(1, i);
  case EXSCAN: return rank * input_at(0, i);
  case ALLTOALLW: return input_at(i / half, rank * half + i % half);
  case HALO: return input_at(1 - rank, (i + half) % (2 * half));
  default: return input_at(1 - rank, i % half);
  }
}

static void freeze_during(int way, int count, int is_heap) {
  float *input = malloc(4 * count), *output = calloc(count, 4), *wanted = malloc(4 * count);
  int half = count / 2, counts[] = {half, half}, places[] = {0, 4 * half};
  MPI_Datatype types[] = {MPI_FLOAT, MPI_FLOAT};
  MPI_Request request;
  MPI_Comm ring;
  MPI_Cart_create(WORLD, 1, (int[]){2}, (int[]){1}, 0, &ring);
  if (!is_heap) MPI_Alloc_mem(4 * count, MPI_INFO_NULL, &output);
  for (int i = 0; i < count; i++) input[i] = input_at(rank, i), wanted[i] = result_at(way, i, half);
  if (!fork()) watch(getppid(), output, wanted, 4 * count);
  usleep((rank == is_heap) * 100000);
  switch (way) {
  case ALLREDUCE: MPI_Iallreduce(input, output, count, MPI_FLOAT, MPI_SUM, WORLD, &request); break;
  case SCAN: MPI_Iscan(input, output, count, MPI_FLOAT, MPI_SUM, WORLD, &request); break;
  case EXSCAN: MPI_Iexscan(input, output, count, MPI_FLOAT, MPI_SUM, WORLD, &request); break;
  case ALLTOALLW: MPI_Ialltoallw(input, counts, places, types, output, counts, places, types, WORLD, &request); break;
  case HALO: MPI_Ineighbor_alltoall(input, half, MPI_FLOAT, output, half, MPI_FLOAT, ring, &request); break;
  default:
    PERSISTENT(Neighbor_allgather)(input, half, MPI_FLOAT, output, half, MPI_FLOAT, ring, MPI_INFO_NULL, &request);
    MPI_Start(&request);
  }
  raise(SIGSTOP);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  int status;
  assert(wait(&status) > 0 && status == 0);
}

static void frozen(void) {
  freeze_during(ALLREDUCE, LARGE, 0);
  for (int way = ALLREDUCE; way < WAYS; way++) freeze_during(way, LARGE / 4, 1);
}

/* Rank 1 is stopped in its wait before rank 0 posts and is stopped too. */
static void frozen_while_waiting(void) {
  enum { COUNT = 4 << 20 };
  float *values = malloc(4 * COUNT), *wanted = malloc(4 * COUNT);
  MPI_Request request;
  for (int i = 0; i < COUNT; i++) values[i] = input_at(rank, i), wanted[i] = result_at(ALLREDUCE, i, 0);
  if (!fork()) {
    if (rank) usleep(100000), kill(getppid(), SIGSTOP);
    watch(getppid(), values, wanted, 4 * COUNT);
  }
  usleep(!rank * 300000);
  MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_FLOAT, MPI_SUM, WORLD, &request);
  if (!rank) raise(SIGSTOP);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  int status;
  assert(wait(&status) > 0 && status == 0 && !memcmp(values, wanted, 4 * COUNT));
}

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(WORLD, &rank);
  if (!strcmp(argv[1], "frozen")) frozen();
  else if (!strcmp(argv[1], "frozen-while-waiting")) frozen_while_waiting();
  else if (!strcmp(argv[1], "errors")) errors();
  else requests(), progress(), threads(), derived();
  return MPI_Finalize();
}

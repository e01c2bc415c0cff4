/* mpi_unusual SCENARIO: legal programs that go past our own limits, or pass unusual types and memory. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { COUNT = 1 << 18 };
static int rank, size;

static void sum_ranks(MPI_Comm comm) {
  int sum = rank + 1;
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
  assert(sum == size * (size + 1) / 2);
}

/* One of each call that counting_profiler.c counts. */
static void plain(void) {
  int values[2] = {1, 1};
  MPI_Comm copy;
  MPI_Request request;
  MPI_Comm_dup(WORLD, &copy);
  sum_ranks(copy);
  MPI_Iallreduce(MPI_IN_PLACE, values, 2, MPI_INT, MPI_SUM, WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  assert(values[1] == size);
}

/* Only rank 0 is at its limit, so the ranks must agree on what they pass on. */
static void communicators(void) {
  enum { MANY = 17000 };
  static MPI_Comm own[MANY];
  MPI_Comm before, during, after;
  MPI_Comm_dup(WORLD, &before);
  for (int i = 0; i < MANY && rank == 0; i++) MPI_Comm_dup(MPI_COMM_SELF, &own[i]);
  MPI_Comm_dup(WORLD, &during);
  sum_ranks(before), sum_ranks(during);
  for (int i = 0; i < MANY && rank == 0; i++) MPI_Comm_free(&own[i]);
  MPI_Comm_dup(WORLD, &after);
  sum_ranks(after);
}

static void in_flight(void) {
  enum { MANY = 40000 };
  static int sums[MANY];
  static MPI_Request requests[MANY];
  if (rank) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  for (int i = 0; i < MANY; i++) sums[i] = i, MPI_Iallreduce(MPI_IN_PLACE, sums + i, 1, MPI_INT, MPI_SUM, WORLD, requests + i);
  if (!rank) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
  for (int i = 0; i < MANY; i++) MPI_Wait(requests + i, MPI_STATUS_IGNORE), assert(sums[i] == size * i);
}

static void fortran_kinds(void) {
  double values[4] = {1, 2, 3, rank};
  MPI_Datatype kind, two;
  MPI_Type_create_f90_real(15, MPI_UNDEFINED, &kind);
  MPI_Type_contiguous(2, kind, &two);
  MPI_Type_commit(&two);
  for (int round = 0; round < 3; round++) MPI_Bcast(values, 2, two, 1, WORLD);
  MPI_Allreduce(MPI_IN_PLACE, values, 4, kind, MPI_SUM, WORLD);
  assert(values[2] == 3 * size && values[3] == size);
}

/* Rank 0 describes its two halves as they lie, and rank 1 back to front. */
static void huge_element(void) {
  const size_t half = (1 << 30) + 4096;
  char *bytes = calloc(2, half);
  MPI_Datatype type;
  MPI_Type_create_struct(2, (int[]){half, half}, (MPI_Aint[]){rank * half, !rank * half}, (MPI_Datatype[]){MPI_CHAR, MPI_BYTE}, &type);
  MPI_Type_commit(&type);
  if (!rank) bytes[1] = 5, bytes[2 * half - 1] = 7;
  MPI_Bcast(bytes, 1, type, 0, WORLD);
  assert(bytes[rank * half + 1] == 5 && bytes[(2 - rank) * half - 1] == 7);
}

/* A stand-in for a GPU's memory: the kernel refuses it, and only a touch by the host MPI opens a page. */
static void open_page(int signal, siginfo_t *fault, void *context) {
  void *callers[12];
  Dl_info caller, libc;
  dladdr(getpid, &libc);
  int count = backtrace(callers, 12), first = 2;
  while (first < count && dladdr(callers[first], &caller) && caller.dli_fbase == libc.dli_fbase) first++;
  if (first == count || strstr(caller.dli_fname, "libdpucoll")) abort();
  assert(!mprotect((void *)((uintptr_t)fault->si_addr & -(uintptr_t)getpagesize()), 1, PROT_READ | PROT_WRITE));
}

static void device_memory(void) {
  int *values = mmap(NULL, 4 * COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void *unused;
  backtrace(&unused, 1);
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = open_page, .sa_flags = SA_SIGINFO}, NULL);
  for (int round = 0; round < 4; round++) {
    MPI_Request request = MPI_REQUEST_NULL;
    for (int i = 0; i < COUNT; i++) values[i] = i + rank;
    if (rank == round / 2) mprotect(values, 4 * COUNT, PROT_NONE);
    if (round % 2) MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_MAX, WORLD, &request);
    else MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_MAX, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++) assert(values[i] == i + size - 1);
  }
}

/* Sums that depend on the order of their terms. It prints a digest, which must not depend on who did the work. */
static void rounding(void) {
  float *input = malloc(4 * COUNT), *output = calloc(COUNT, 4);
  uint64_t digest = 1;
  srand48(rank);
  for (int round = 0; round < 24; round++) {
    MPI_Request request = MPI_REQUEST_NULL;
    for (int i = 0; i < COUNT; i++) input[i] = (drand48() - 0.5) * (1 << i % 20);
    if (round % 4 == 0) MPI_Allreduce(input, output, COUNT - round, MPI_FLOAT, MPI_SUM, WORLD);
    else if (round % 4 == 1) MPI_Reduce(input, output, COUNT, MPI_FLOAT, MPI_SUM, round % size, WORLD);
    else if (round % 4 == 2) MPI_Reduce_scatter_block(input, output, COUNT / size, MPI_FLOAT, MPI_SUM, WORLD);
    else MPI_Iallreduce(input, output, 2000, MPI_FLOAT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < 4 * COUNT; i++) digest = (digest ^ ((uint8_t *)output)[i]) * 0x100000001b3;
  }
  printf("digest %016llx on rank %d\n", (unsigned long long)digest, rank);
}

static void late_rank(void) {
  for (int round = 0; round < 10; round++) {
    usleep(100000 * rank);
    MPI_Allreduce(MPI_IN_PLACE, (float[1000]){0}, 1000, MPI_FLOAT, MPI_SUM, WORLD);
  }
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
#define SCENARIO(name) if (!strcmp(argv[1], #name)) name(), printf("%s is right\n", #name)
  SCENARIO(plain); SCENARIO(communicators); SCENARIO(in_flight); SCENARIO(fortran_kinds);
  SCENARIO(huge_element); SCENARIO(device_memory); SCENARIO(rounding); SCENARIO(late_rank);
  return MPI_Finalize();
}

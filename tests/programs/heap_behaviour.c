/* heap_behaviour SCENARIO, on two ranks: memory that collectives use must still behave as ordinary memory. */
#define _GNU_SOURCE
#include <assert.h>
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20, COUNT = MIB + 3, BYTES = 4 * COUNT };
static int rank;

/* The inode of the memory file that is shared at this address, or 0. */
static long file_at(const void *address) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4200], access[5];
  long found = 0, inode;
  for (uintptr_t start, end; fgets(line, sizeof line, maps);)
    if (sscanf(line, "%lx-%lx %4s %*s %*s %ld", &start, &end, access, &inode) == 4 && start <= (uintptr_t)address &&
        (uintptr_t)address < end && access[3] == 's')
      found = inode;
  fclose(maps);
  return found;
}

static long status_mib(const char *file, const char *field) {
  FILE *status = fopen(file, "r");
  char line[200];
  long kib = -1;
  while (fgets(line, sizeof line, status))
    if (!strncmp(line, field, strlen(field))) kib = atol(line + strlen(field));
  fclose(status);
  return kib >> 10;
}

static int holds(const int *values, size_t count, int wanted) {
  size_t right = 0;
  while (right < count && ((volatile const int *)values)[right] == wanted) right++;
  return right == count;
}

static void set(int *values, size_t count, int value) {
  for (size_t i = 0; i < count; i++) values[i] = value;
}

/* Leaves 3 in each. */
static int *use(int *values, size_t count, int times) {
  while (times--) {
    set(values, count, rank + 1);
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    assert(holds(values, count, 3));
  }
  return values;
}

static int *moved(int *values, size_t count) {
  assert(file_at(use(values, count, 3) + count / 2));
  return values;
}

static void reap(pid_t child) {
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
}

/* Neither the child nor the parent sees what the other, or the agent, writes after the fork. */
static void fork_around(int *values, MPI_Request *request) {
  int told[2], first = values[0];
  char byte;
  assert(!pipe(told));
  pid_t child = fork();
  if (!child) {
    int is_right = read(told[0], &byte, 1) == 1 && holds(values, COUNT, first);
    set(values, COUNT, -1);
    free(values);
    _exit(!is_right || !holds(calloc(COUNT, 4), COUNT, 0));
  }
  if (request && rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
  if (request) MPI_Wait(request, MPI_STATUS_IGNORE);
  else set(values, COUNT, 9);
  assert(write(told[1], "", 1) == 1);
  reap(child);
  assert(holds(values, COUNT, request ? 6 : 9));
}

static void forks(void) {
  int *values = moved(malloc(BYTES), COUNT), *special;
  fork_around(values, NULL);
  MPI_Request request;
  moved(values, COUNT);
  if (rank) MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
  if (rank) MPI_Wait(&request, MPI_STATUS_IGNORE);
  else fork_around(values, &request);
  free(moved(values, COUNT));

  MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &special);
  moved(special, COUNT);
  pid_t child = fork();
  if (!child) set(special, COUNT, -1), _exit(0);
  reap(child);
  assert(holds(special, COUNT, 3));
  MPI_Free_mem(special);
}

static void resizing(void) {
  int *values = moved(malloc(BYTES), COUNT);
  assert(malloc_usable_size(values) >= BYTES);
  assert(holds(values = realloc(values, 3 * BYTES), COUNT, 3));
  assert(holds(values = realloc(moved(values, 3 * COUNT), 400), 100, 3));
  free(values);
  for (int round = 0; round < 4; round++) {
    assert(holds(values = calloc(COUNT, 4), COUNT, 0));
    free(moved(values, COUNT));
    assert(!posix_memalign((void **)&values, 64 << 4 * round, BYTES) && (uintptr_t)values % (64 << 4 * round) == 0);
    free(moved(values, COUNT));
  }
}

static void advice(void) {
  size_t page = getpagesize(), ints = 64 * page / 4;
  int *values = moved(aligned_alloc(page, 4 * MIB), MIB);
  assert(!madvise(values + ints, 4 * ints, MADV_DONTNEED));
  assert(holds(values, ints, 3) && holds(values + ints, ints, 0) && holds(values + 2 * ints, ints, 3));
  assert(!madvise(moved(values, MIB), 4 * ints, MADV_WIPEONFORK) || !file_at(values));
  free(use(values, MIB, 2));

  /* A new mapping at an old address is new memory, in a block or outside one. */
  int *block = moved(aligned_alloc(page, 4 * MIB), MIB), *plain = mmap(0, 4 * MIB, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int round = 0; round < 4; round++) {
    values = round % 2 ? block : plain;
    assert(!munmap(use(values, MIB, 3), 4 * MIB));
    assert(mmap(values, 4 * MIB, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == values && holds(values, MIB, 0));
  }
}

/* RSS would count a page again for each mapping of it. */
static long resident_mib(void) { return status_mib("/proc/self/smaps_rollup", "Pss:"); }

static void residency(void) {
  long before = resident_mib();
  int *values = malloc(1024L * MIB), *special;
  MPI_Alloc_mem(1024L * MIB, MPI_INFO_NULL, &special);
  moved(values + 100 * MIB, COUNT), moved(special, COUNT);
  assert(resident_mib() - before < 16);
  free(values), MPI_Free_mem(special);
}

static volatile int is_over;
static void *count_up(void *place) {
  long count = 0;
  while (!is_over) ++*(volatile long *)place, count++;
  return (void *)count;
}

/* Another thread writes the bytes next to a buffer while that is moved and reduced. */
static void neighbours(void) {
  long *block = calloc(BYTES + 20000, 1);
  pthread_t thread;
  void *count;
  pthread_create(&thread, NULL, count_up, block + 1000);
  moved((int *)(block + 1001), COUNT);
  is_over = 1;
  pthread_join(thread, &count);
  assert(block[1000] == (long)count && holds((int *)(block + 1001) + COUNT, 100, 0));
  free(block);
}

/* A buffer that is allocated for each call is, after the first few, always the same file. */
static void churn(void) {
  long last = 0;
  for (int round = 0; round < 12; round++) {
    int *values = use(malloc(5 * MIB), 5 * MIB / 4, 1);
    long file = file_at(values + MIB / 2);
    assert(round < 4 || (file && file == last));
    last = file;
    free(values);
  }
}

/* Sizes keep changing, and at the end the memory is wanted in small pieces. */
static void peak(void) {
  for (size_t mib = 8; mib <= 96; mib += 11) free(use(malloc(mib * MIB), mib * MIB / 4, 3));
  static void *volatile pieces[100 << 10];
  for (int i = 0; i < 100 << 10; i++) memset(pieces[i] = malloc(1000), 1, 1000);
  printf("peak of %ld MiB\n", status_mib("/proc/self/status", "VmHWM:"));
  free(pieces[0]);
}

/* Says where the results were, all of them right. */
static void places(void) {
  static int in_data[COUNT];
  int on_stack[COUNT / 4], *on_heap = malloc(BYTES);
  assert(!file_at(use(in_data, COUNT, 3) + COUNT / 2) && !file_at(use(on_stack, COUNT / 4, 3) + COUNT / 8));
  puts(file_at(use(on_heap, COUNT, 3) + COUNT / 2) ? "the heap was shared" : "the heap was copied");
  free(on_heap);
}

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#define SCENARIO(name) if (!strcmp(argv[1], #name)) name(), printf("%s is right\n", #name)
  SCENARIO(forks); SCENARIO(resizing); SCENARIO(advice); SCENARIO(residency);
  SCENARIO(neighbours); SCENARIO(churn); SCENARIO(peak); SCENARIO(places);
  return MPI_Finalize();
}

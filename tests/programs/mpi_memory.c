/* mpi_memory SCENARIO: a program's memory, files and forks are its own, whatever collectives it makes. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

#define WORLD MPI_COMM_WORLD
enum { PAGE = 4096, COUNT = 5 << 20 };
static int rank, size;

/* A blocking sum and a non-blocking one, which the ranks and the agent do. */
static void sum_twice(MPI_Comm comm, int *values, int count) {
  MPI_Request request;
  for (int i = 0; i < count; i++) values[i] = i % 1000;
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm);
  MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  for (int i = 0; i < count; i++) assert(values[i] == i % 1000 * size * size);
}

/* What a device that had pinned the page would still use. */
static uint64_t frame_of(const void *address) {
  uint64_t entry;
  int file = open("/proc/self/pagemap", O_RDONLY);
  assert(pread(file, &entry, 8, (uintptr_t)address / PAGE * 8) == 8);
  close(file);
  return entry & ((1ul << 55) - 1);
}

static int is_shared_with_a_child(int *value) {
  int before = *value, status;
  if (!fork()) ++*value, _exit(0);
  assert(wait(&status) > 0 && status == 0);
  return *value != before;
}

static void pages(void) {
  int *values = malloc(4 * COUNT);
  memset(values, 1, 4 * COUNT);
  uint64_t before = frame_of(values + COUNT / 2);
  for (int round = 0; round < 4; round++) sum_twice(WORLD, values, COUNT);
  assert(before && frame_of(values + COUNT / 2) == before && !is_shared_with_a_child(values + COUNT / 2));
}

static void alloc_mem(void) {
  MPI_Info info;
  MPI_Info_create(&info);
  for (int is_named = 0; is_named < 2; is_named++) {
    int *values;
    if (is_named) MPI_Info_set(info, "dpucoll_memory", "library");
    MPI_Alloc_mem(4 * COUNT, rank || is_named ? info : MPI_INFO_NULL, &values);
    for (int round = 0; round < 3; round++) sum_twice(WORLD, values, COUNT);
    assert(is_shared_with_a_child(values + COUNT / 2) == is_named);
    assert(MPI_Free_mem(values) == MPI_SUCCESS);
  }
}

static int open_files(void) {
  DIR *folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

/* In KiB: this rank's share of the segment. */
static long segment_kib(void) {
  FILE *maps = fopen("/proc/self/smaps", "r");
  char line[4200];
  long total = 0, kib;
  for (int is_ours = 0; fgets(line, sizeof line, maps);) {
    is_ours |= strstr(line, "dpucoll-node") != NULL;
    if (is_ours && sscanf(line, "Pss: %ld", &kib) == 1) total += kib, is_ours = 0;
  }
  fclose(maps);
  return total;
}

static void many_communicators(void) {
  enum { MANY = 1200 };
  static MPI_Comm comms[MANY];
  int *values = malloc(4 * COUNT), files = open_files(), status;
  for (int i = 0; i < MANY; i++) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = 0; i < MANY; i++) sum_twice(comms[i], values, i % 100 ? 2000 : 500000);
  sum_twice(WORLD, values, COUNT);
  long kib = segment_kib();
  printf("the segment takes %ld KiB\n", kib);
  assert(kib > 0 && kib < 3300 && open_files() <= files + 2);
  if (!fork()) _exit(segment_kib() != 0);
  assert(wait(&status) > 0 && status == 0);
}

static pthread_mutex_t pool = PTHREAD_MUTEX_INITIALIZER;
static void lock_pool(void) { pthread_mutex_lock(&pool); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool); }

static void *churn(void *is_over) {
  while (!*(volatile int *)is_over) {
    lock_pool();
    void *volatile block = malloc(1 << 20);
    free(block);
    unlock_pool();
    usleep(50);
  }
  return NULL;
}

/* Another thread allocates under a lock that the program's own fork handler takes. */
static void forks(void) {
  int *values = malloc(4 * COUNT), is_over = 0;
  pthread_t thread;
  pthread_atfork(lock_pool, unlock_pool, unlock_pool);
  pthread_create(&thread, NULL, churn, &is_over);
  for (int round = 0; round < 30; round++) sum_twice(WORLD, values, 1 << 18), assert(!is_shared_with_a_child(values));
  is_over = 1;
  pthread_join(thread, NULL);
}

static void memcheck(void) {
  assert(RUNNING_ON_VALGRIND);
  for (int count = 3; count < COUNT; count *= 1200) {
    int *own = calloc(count, 4), *results = malloc(8 * count);
    MPI_Request request;
    MPI_Allreduce(own, results, count, MPI_INT, MPI_SUM, WORLD);
    MPI_Iallreduce(own, results + count, count, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    assert(!VALGRIND_CHECK_MEM_IS_DEFINED(results, 8 * count));
  }
}

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
#define SCENARIO(name) if (!strcmp(argv[1], #name)) name(), printf("%s is right\n", #name)
  SCENARIO(pages); SCENARIO(alloc_mem); SCENARIO(many_communicators); SCENARIO(forks); SCENARIO(memcheck);
  return MPI_Finalize();
}

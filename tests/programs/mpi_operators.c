/* On two ranks: every predefined op on every type that MPI allows it, against the host MPI's MPI_Reduce_local. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { COUNT = 12, ROOM = 32 * COUNT };
/* Which of the ops below apply. */
enum { ORDER = 3, ARITHMETIC = 3 << 2, LOGIC = 7 << 4, BITS = 7 << 7, LOCATION = 3 << 10 };
enum { C_INTEGER = ORDER | ARITHMETIC | LOGIC | BITS, INTEGER = ORDER | ARITHMETIC | BITS, REAL = ORDER | ARITHMETIC };
static int rank, pairs, wrong;

static void check(const char *name, MPI_Datatype type, int allowed, char inputs[2][ROOM], int (*same)(void *, void *)) {
  MPI_Op ops[] = {MPI_MIN,  MPI_MAX,  MPI_SUM, MPI_PROD, MPI_LAND,   MPI_LOR,
                  MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MINLOC, MPI_MAXLOC};
  for (int op = 0; op < 12; op++) {
    _Alignas(32) char got[ROOM] = {0}, wanted[ROOM];
    if (!(allowed >> op & 1)) continue;
    MPI_Reduce_local(inputs[0], memcpy(wanted, inputs[1], ROOM), COUNT, type, ops[op]);
    MPI_Allreduce(inputs[rank], got, COUNT, type, ops[op], MPI_COMM_WORLD);
    if (pairs++, !same(got, wanted)) wrong++, printf("op %d on %s is wrong\n", op, name);
  }
}

/* `n` is a small number, of either sign or zero, that depends on the rank `r` and the place `i`. */
#define CHECK(type, datatype, allowed, fill, equal)                      \
  do {                                                                   \
    typedef type element;                                                \
    _Alignas(32) char inputs[2][ROOM] = {{0}};                           \
    int same(void *got, void *wanted) {                                  \
      int right = 0;                                                     \
      for (element *a = got, *b = wanted; right < COUNT && (equal); a++, b++) right++; \
      return right == COUNT;                                             \
    }                                                                    \
    for (int r = 0; r < 2; r++)                                          \
      for (int i = 0; i < COUNT; i++) {                                  \
        element *a = (element *)inputs[r] + i;                           \
        int n = (r ? i / 3 : i % 5) - 1;                                 \
        fill;                                                            \
      }                                                                  \
    check(#datatype, datatype, allowed, inputs, same);                   \
  } while (0)
#define SIGNED(type, datatype, allowed) CHECK(type, datatype, allowed, *a = n, *a == *b)
#define UNSIGNED(type, datatype, allowed) CHECK(type, datatype, allowed, *a = n + 1, *a == *b)
#define LOGICAL(type, datatype) CHECK(type, datatype, LOGIC, *a = n & 1, *a == *b)
#define COMPLEX(type, datatype) CHECK(_Complex type, datatype, ARITHMETIC, *a = n + (i - r) * 1.0i, *a == *b)
#define PAIR(first, second, datatype)                                                               \
  CHECK(struct { first value; second index; }, datatype, LOCATION, (a->value = n, a->index = r * i - 2), \
        a->value == b->value && a->index == b->index)

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  SIGNED(signed char, MPI_SIGNED_CHAR, C_INTEGER); UNSIGNED(unsigned char, MPI_UNSIGNED_CHAR, C_INTEGER);
  SIGNED(short, MPI_SHORT, C_INTEGER); UNSIGNED(unsigned short, MPI_UNSIGNED_SHORT, C_INTEGER);
  SIGNED(int, MPI_INT, C_INTEGER); UNSIGNED(unsigned, MPI_UNSIGNED, C_INTEGER);
  SIGNED(long, MPI_LONG, C_INTEGER); UNSIGNED(unsigned long, MPI_UNSIGNED_LONG, C_INTEGER);
  SIGNED(long long, MPI_LONG_LONG, C_INTEGER); UNSIGNED(unsigned long long, MPI_UNSIGNED_LONG_LONG, C_INTEGER);
  SIGNED(signed char, MPI_INT8_T, C_INTEGER); UNSIGNED(unsigned char, MPI_UINT8_T, C_INTEGER);
  SIGNED(short, MPI_INT16_T, C_INTEGER); UNSIGNED(unsigned short, MPI_UINT16_T, C_INTEGER);
  SIGNED(int, MPI_INT32_T, C_INTEGER); UNSIGNED(unsigned, MPI_UINT32_T, C_INTEGER);
  SIGNED(long, MPI_INT64_T, C_INTEGER); UNSIGNED(unsigned long, MPI_UINT64_T, C_INTEGER);
  SIGNED(MPI_Aint, MPI_AINT, INTEGER); UNSIGNED(MPI_Offset, MPI_OFFSET, INTEGER); SIGNED(MPI_Count, MPI_COUNT, INTEGER);
  SIGNED(int, MPI_INTEGER, INTEGER); SIGNED(signed char, MPI_INTEGER1, INTEGER); SIGNED(short, MPI_INTEGER2, INTEGER);
  SIGNED(int, MPI_INTEGER4, INTEGER); SIGNED(long, MPI_INTEGER8, INTEGER); UNSIGNED(unsigned char, MPI_BYTE, BITS);
  SIGNED(float, MPI_FLOAT, REAL); SIGNED(double, MPI_DOUBLE, REAL); SIGNED(long double, MPI_LONG_DOUBLE, REAL);
  SIGNED(float, MPI_REAL, REAL); SIGNED(double, MPI_DOUBLE_PRECISION, REAL);
  SIGNED(float, MPI_REAL4, REAL); SIGNED(double, MPI_REAL8, REAL);
  LOGICAL(int, MPI_LOGICAL); LOGICAL(_Bool, MPI_C_BOOL); LOGICAL(_Bool, MPI_CXX_BOOL);
  COMPLEX(float, MPI_C_FLOAT_COMPLEX); COMPLEX(double, MPI_C_DOUBLE_COMPLEX); COMPLEX(long double, MPI_C_LONG_DOUBLE_COMPLEX);
  COMPLEX(float, MPI_CXX_FLOAT_COMPLEX); COMPLEX(double, MPI_CXX_DOUBLE_COMPLEX); COMPLEX(long double, MPI_CXX_LONG_DOUBLE_COMPLEX);
  COMPLEX(float, MPI_COMPLEX); COMPLEX(double, MPI_DOUBLE_COMPLEX); COMPLEX(float, MPI_COMPLEX8); COMPLEX(double, MPI_COMPLEX16);
  PAIR(short, int, MPI_SHORT_INT); PAIR(int, int, MPI_2INT); PAIR(long, int, MPI_LONG_INT);
  PAIR(float, int, MPI_FLOAT_INT); PAIR(double, int, MPI_DOUBLE_INT); PAIR(long double, int, MPI_LONG_DOUBLE_INT);
  PAIR(int, int, MPI_2INTEGER); PAIR(float, float, MPI_2REAL); PAIR(double, double, MPI_2DOUBLE_PRECISION);
  printf("%d pairs, %d wrong\n", pairs, wrong);
  return MPI_Finalize();
}

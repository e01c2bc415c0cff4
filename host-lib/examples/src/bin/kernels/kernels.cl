// Ordinary kernels, which know nothing of the cluster.

kernel void matrix_times_vector(global const float *matrix, global const float *vector, global float *product, uint columns) {
  size_t row = get_global_id(0);
  float sum = 0;
  for (uint column = 0; column < columns; column++) sum += matrix[row * columns + column] * vector[column];
  product[row] = sum;
}

kernel void histogram(global const uchar *samples, global uint *bins) {
  atomic_inc(&bins[samples[get_global_id(0)]]);
}

// How many steps each number takes to reach 1, if it is halved when even, and else tripled plus one.
kernel void collatz(global ushort *steps, uint width) {
  size_t place = get_global_id(1) * width + get_global_id(0);
  ushort count = 0;
  for (ulong n = place + 1; n > 1; count++) n = n % 2 ? 3 * n + 1 : n / 2;
  steps[place] = count;
}

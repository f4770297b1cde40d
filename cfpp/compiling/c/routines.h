/* What is not elementwise. Each works in place, on packed rows. See `compiling.routines`. */

/* From the lower triangle. If the matrix is not positive definite, the result is the order of the
   first minor that is not, as in LAPACK. */
static inline double cholesky(double *a, int64_t size) {
  for (int64_t i = 0; i < size; i++) {
    double *row = a + i * size;
    for (int64_t j = 0; j <= i; j++) {
      double known = 0, *other = a + j * size;
      for (int64_t k = 0; k < j; k++) known += row[k] * other[k];
      if (j == i && !(row[i] - known > 0)) return i + 1;
      row[j] = j == i ? sqrt(row[i] - known) : (row[j] - known) / other[j];
    }
    for (int64_t j = i + 1; j < size; j++) row[j] = 0;
  }
  return 0;
}

/* Solves `a x = b`, where `x` holds `b` at first. */
static inline void solve_triangular(double *x, const double *a, int64_t size, int64_t columns,
                                    int is_upper, int has_unit_diagonal) {
  for (int64_t step = 0; step < size; step++) {
    int64_t i = is_upper ? size - 1 - step : step, first = is_upper ? i + 1 : 0;
    double *row = x + i * columns, scale = has_unit_diagonal ? 1 : 1 / a[i * size + i];
    for (int64_t j = first; j < first + step; j++) {
      double weight = a[i * size + j], *solved = x + j * columns;
#pragma omp simd
      for (int64_t k = 0; k < columns; k++) row[k] -= weight * solved[k];
    }
#pragma omp simd
    for (int64_t k = 0; k < columns; k++) row[k] *= scale;
  }
}

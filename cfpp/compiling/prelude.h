/* What every generated loop may use. */
#include <stdint.h>
#ifdef __linux__
#define __FAST_MATH__ 1 /* so that glibc offers its vector functions; the arithmetic stays exact */
#endif
#include <math.h>

static inline double larger(double a, double b) { return (a > b) | (a != a) ? a : b; }
static inline double smaller(double a, double b) { return (a < b) | (a != a) ? a : b; }
static inline double sign(double x) { return (x > 0 ? 1. : 0.) - (x < 0 ? 1. : 0.); }
static inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static inline double log_sigmoid(double x) { return smaller(x, 0) - log1p(exp(-fabs(x))); }

/* Ten steps of the recurrence, then the asymptotic series. Below zero, by reflection. */
static inline double digamma(double x) {
  if (x == 0) return copysign(INFINITY, -x);
  double total = 0, pi = 3.14159265358979323846;
  if (x < 0) {
    total = x == floor(x) ? NAN : -pi / tan(pi * (x - floor(x)));
    x = 1 - x;
  }
  for (; x < 10; x++) total -= 1 / x;
  double z = 1 / (x * x);
  double tail = 1. / 132 - z * (691. / 32760 - z / 12);
  double series = 1. / 12 - z * (1. / 120 - z * (1. / 252 - z * (1. / 240 - z * tail)));
  return total + log(x) - .5 / x - z * series;
}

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

/* The normal quantile, by Wichura's (1988) algorithm AS 241, without branches. */
static const double WICHURA[6][8] = {
    {2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987, 13731.69376550946,
     1971.5909503065513, 133.14166789178438, 3.3871328727963665},
    {5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0},
    {0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835},
    {1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0},
    {2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103},
    {2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0}};

static inline double septic(const double *c, double x) {
  double high = ((c[0] * x + c[1]) * x + c[2]) * x + c[3];
  return (((high * x + c[4]) * x + c[5]) * x + c[6]) * x + c[7];
}

static inline __attribute__((always_inline)) double ndtri(double p) {
  double q = p - .5, r = sqrt(-log(q < 0 ? p : 1 - p)), c = .180625 - q * q;
  double a = q * septic(WICHURA[0], c), b = septic(WICHURA[1], c);
  double near = septic(WICHURA[2], r - 1.6), near_under = septic(WICHURA[3], r - 1.6);
  double far = septic(WICHURA[4], r - 5), far_under = septic(WICHURA[5], r - 5);
  double over = copysign(r <= 5 ? near : far, q), under = r <= 5 ? near_under : far_under;
  double z = (fabs(q) <= .425 ? a : over) / (fabs(q) <= .425 ? b : under);
  return r == INFINITY ? q * r : z;
}

/* `noise.keyed`, with the key in two halves. */
static inline uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

static inline double keyed(double high, double low, double draw, double counter) {
  uint64_t step = 0x9E3779B97F4A7C15, key = (uint64_t)(int64_t)high << 32 | (int64_t)low;
  uint64_t bits = mixed(mixed((int64_t)draw * step + key) + (int64_t)counter * step);
  return ((int64_t)(bits >> 12) + .5) * 0x1p-52;
}

/* `noise.counts`, where P(0) is `mass` and P(k + 1) / P(k) is (first + k * change) / (k + 1).
   These give NaN wherever they might differ from it. */
static inline double count_share(double k, double above, double mass, double first, double change) {
  if (!(k >= 0 && k < 400 && k == floor(k) && mass > 1e-250)) return NAN;
  double below = mass;
  for (double j = 0; j < k; j++) below += mass *= (first + j * change) / (j + 1);
  double p = below - above * mass, margin = smaller(above, 1 - above) * mass;
  return margin > 1e-12 * below && p > 1e-6 * below && p < 1 - 1e-6 ? p : NAN;
}

static inline double count_at(double p, double mass, double first, double change) {
  if (!(mass > 1e-250 && p < 1 - 1e-9)) return NAN;
  double k = 0, gap = p - mass;
  for (; gap > 1e-11 && k < 400; k++) gap -= mass *= (first + k * change) / (k + 1);
  return gap < -1e-11 ? k : NAN;
}

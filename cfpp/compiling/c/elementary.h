/* Exponentials, logarithms and gamma functions that any compiler can vectorise. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define MAD(a, b, c) __builtin_fma(a, b, c)
#else
#define MAD(a, b, c) ((a) * (b) + (c))
#endif
#define CUBIC(x, a, b, c, d) MAD(MAD(MAD(d, x, c), x, b), x, a) /* a + b x + c x^2 + d x^3 */

/* 2 atanh(s) / s - 2, for s within 0.172 of 0. For s = f / (2 + f), 2 atanh(s) is log(1 + f). */
INLINE double atanh_series(double s) {
  double z = s * s, z2 = z * z, z4 = z2 * z2, low = CUBIC(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
  double middle = CUBIC(z, 2. / 11, 2. / 13, 2. / 15, 2. / 17), high = MAD(z, 2. / 21, 2. / 19);
  return z * MAD(MAD(high, z4, middle), z4, low);
}

/* Recent glibc has vector forms of these, which only gcc finds. They cost less to compile. */
#ifndef HAS_VECTOR_MATH
#define ROUNDER 0x1.8p52 /* adding it rounds to a whole number, which is left in the lowest bits */
#define LOG_2_HIGH 0x1.62e42feep-1 /* so short that its whole multiples are exact */
#define LOG_2_LOW 0x1.a39ef35793c76p-33

typedef union { double number; uint64_t bits; } Double;
INLINE uint64_t bits_of(double x) { return (Double){.number = x}.bits; }
INLINE double from_bits(uint64_t bits) { return (Double){.bits = bits}.number; }
INLINE double two_to(double whole) { return from_bits(bits_of(whole + (ROUNDER + 1023)) << 52); }
INLINE double nearest(double x) { return (x + ROUNDER) - ROUNDER; }

/* exp(x - k log 2) - 1, by Taylor's series, where k is the nearest whole number to x / log 2. */
INLINE double reduced_expm1(double x, double k) {
  double r = MAD(k, -LOG_2_LOW, MAD(k, -LOG_2_HIGH, x)), r2 = r * r, r4 = r2 * r2;
  double low = CUBIC(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120);
  double middle = CUBIC(r, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880);
  double high = CUBIC(r, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  return MAD(MAD(MAD(high, r4, middle), r4, low), r2, r);
}

/* The power of two comes in two parts, so that neither overflows or underflows too soon. */
INLINE double own_exp(double x) {
  x = x < -750 ? -750 : x > 710 ? 710 : x;
  double k = nearest(x * (1 / LOG_2)), half = nearest(k * .5);
  return (1 + reduced_expm1(x, k)) * two_to(half) * two_to(k - half);
}

INLINE double own_expm1(double x) {
  x = x < -40 ? -40 : x > 710 ? 710 : x;
  double k = nearest(x * (1 / LOG_2)), half = two_to(k - 1), rest = reduced_expm1(x, k);
  return k == 0 ? copysign(rest, x) : 2 * MAD(half, rest, half - .5);
}

/* From x = 2^k (1 + f), with 1 + f within a factor of root 2 of 1. */
INLINE double own_log(double x) {
  uint64_t bits = bits_of(x < 0x1p-1000 ? x * 0x1p60 : x), root_half = 0x3FE6A09E667F3BCD;
  uint64_t exponent = (bits + (bits_of(1.) - root_half)) >> 52;
  double k = from_bits(exponent | bits_of(0x1p52)) - (0x1p52 + 1023) - (x < 0x1p-1000 ? 60. : 0.);
  double f = from_bits(bits - (exponent << 52) + bits_of(1.)) - 1, s = f / (2 + f);
  double result = MAD(k, LOG_2_HIGH, f + MAD(s, atanh_series(s) - f, k * LOG_2_LOW));
  return (x > 0) & (x < INFINITY) ? result : x == 0 ? -INFINITY : x < 0 ? NAN : x;
}

/* The second term puts back what rounding took from 1 + x. */
INLINE double own_log1p(double x) {
  double sum = 1 + x;
  return sum == 1 ? x : own_log(sum) + finite_or_0((x - (sum - 1)) / sum);
}

#define exp own_exp
#define expm1 own_expm1
#define log own_log
#define log1p own_log1p
#endif

/* This is quicker than glibc's too. */
INLINE double own_tanh(double x) {
  double t = expm1(-2 * fabs(x));
  return copysign(t / (t + 2), x);
}
#define tanh own_tanh

/* log(1 + t) for t from 0 to 1, in less than half the time of `log1p`. */
INLINE double log1p_of_share(double t) {
  double s = (t > .4142 ? t - 1 : t) / (t + (t > .4142 ? 3. : 2.));
  return MAD(s, atanh_series(s), 2 * s) + (t > .4142 ? LOG_2 : 0.);
}

INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
INLINE double log_sigmoid(double x) { return smaller(x, 0) - log1p_of_share(exp(-fabs(x))); }
INLINE double log_add_exp(double a, double b) {
  return larger(a, b) + log1p_of_share(exp(a == b ? 0. : -fabs(a - b)));
}

/* sin(pi r) for r within 1/2 of 0, by Taylor's series. */
INLINE double sin_pi(double r) {
  double x = PI * r, z = x * x, z4 = z * z * (z * z);
  double low = CUBIC(z, 1., -1. / 6, 1. / 120, -1. / 5040);
  double middle = CUBIC(z, 1. / 362880, -1. / 39916800, 1. / 6227020800, -1. / 1307674368000);
  double high = MAD(MAD(z, 1 / 5109094217170944e4, -1 / 121645100408832e3), z, 1 / 355687428096e3);
  return x * MAD(MAD(high, z4, middle), z4, low);
}

/* log gamma(x) less Stirling's approximation, for x of 10 or more. */
INLINE double stirling_error(double x) {
  double r = 1 / x, z = r * r, high = CUBIC(z, -1. / 1680, 1. / 1188, -691. / 360360, 1. / 156);
  return r * CUBIC(z, 1. / 12, -1. / 360, 1. / 1260, high);
}

/* Both functions take a small argument up by ten, through the product x (x + 1) ... (x + 9). In
   pairs, its factors are u, u + 8, u + 14, u + 18 and u + 20, with u = x (x + 9). An argument that
   is not positive is reflected. */
INLINE double rising(double u) { return u * (u + 8) * ((u + 14) * (u + 18)) * (u + 20); }

INLINE double log_gamma(double x) {
  double y = x > 0 ? x : 1 - x, big = y < 10 ? y + 10 : y;
  double product = y < 10 ? rising(y * (y + 9)) : 1.;
  double stirling = (big - .5) * (log(big) - 1) + (LOG_ROOT_2_PI - .5) + stirling_error(big);
  double rest = log(x > 0 ? product : fabs(sin_pi(x - rint(x))) / (PI * product));
  double result = (x > 0 ? stirling : -stirling) - rest;
  return (x == 1) | (x == 2) ? 0. : fabs(x) == INFINITY ? INFINITY : result;
}

INLINE double digamma(double x) {
  double y = x > 0 ? x : 1 - x, big = y < 10 ? y + 10 : y, u = y * (y + 9), r = x - rint(x);
  double slope = CUBIC(u, 40320., 24352., 3924., MAD(u, 5., 240.)); /* of `rising` */
  double z = 1 / (big * big), high = CUBIC(z, -1. / 240, 1. / 132, -691. / 32760, 1. / 12);
  double result = log(big) - .5 / big - z * CUBIC(z, 1. / 12, -1. / 120, 1. / 252, high);
  result -= y < 10 ? slope * (2 * y + 9) / rising(u) : 0.;
  double reflected = r == 0 ? NAN : result - PI * sin_pi(.5 - fabs(r)) / sin_pi(r);
  return x > 0 ? result : x == 0 ? copysign(INFINITY, -x) : reflected;
}
